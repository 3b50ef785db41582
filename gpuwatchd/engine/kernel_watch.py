"""Recording the kernel's GPU messages in the state, each exactly once."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.kernel_events import clearing_of, lasting, located
from gpuwatchd.diagnosis.logs import Classifier, KernelFinding
from gpuwatchd.host.kmsg import KernelLog, KernelRecord
from gpuwatchd.model.findings import SEVERITIES, Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import condition_key
from gpuwatchd.state.conditions.storms import note_occurrences
from gpuwatchd.state.cursors import read_cursor, write_cursor
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.transaction import Transaction, open_transaction

# The backlog found at start-up is read whole, since the first verdict depends on it.
_BACKLOG_BATCH_RECORDS = 20_000
_BATCHES_A_POLL = 50
# A later burst is taken in slices, with the host's readings in between.
_BATCH_RECORDS = 2000
_SLICE_SECONDS = 0.5
# A reset usually ends within this time. Calling the GPU failed at its start would drain a node for nothing.
_RECOVERY_SECONDS = 30

# By message.
_Matches = dict[str, KernelFinding | None]


class _Position(Struct, kw_only=True):
    """How far the kernel log has been read.

    It is stored in the same transaction as what was read, so a crash neither loses nor repeats a record.
    """

    boot_id: str | None
    sequence: int = -1
    # False until the log has once been read to its end. Messages up to then go only into the history.
    caught_up: bool = False
    # By "gpu xid": events already counted through NVML, so that a reader of the log does not count them
    # again.
    from_nvml: dict[str, int] = {}


class KernelWatch:
    """Follows the kernel log, and turns its GPU messages into events, counters and conditions."""

    def __init__(self, sysroot: Path, store: Store, classifier: Classifier) -> None:
        self._log = KernelLog(sysroot)
        self._store = store
        self._classifier = classifier
        self._mutex = threading.Lock()
        # Why the log cannot be read, with "" for not tried yet.
        self._problem: str | None = ""
        self._behind = False

    def poll(self, gpus: Sequence[Gpu], sample: HostSample) -> list[KernelFinding]:
        """Record the new messages, and return the findings that are current and not merely history."""
        live: list[KernelFinding] = []
        with self._mutex:
            backlog, deadline = self._problem is not None, time.monotonic() + _SLICE_SECONDS
            limit = _BACKLOG_BATCH_RECORDS if backlog else _BATCH_RECORDS
            for _ in range(_BATCHES_A_POLL):
                try:
                    records, problem = self._log.read(limit), None
                except OSError as error:
                    records, problem = [], f"{self._log.path}: {error.strerror}"
                behind = len(records) >= limit
                if records or problem != self._problem or self._behind:
                    # Classified outside the transaction, which would block a pause or a worker's preemptor.
                    matches = self._classify(records, sample)
                    with open_transaction(self._store, sample.boot_id) as transaction:
                        self._note_access(transaction, problem)
                        if problem is None:
                            live += _record_news(
                                transaction, records, matches, gpus, sample, at_end=not behind
                            )
                self._problem, self._behind = problem, behind
                if not behind or (not backlog and time.monotonic() > deadline):
                    break
        return live

    def take_xids(self, gpus: Sequence[Gpu], sample: HostSample) -> list[KernelFinding]:
        """Record NVML's Xid events, which replace the kernel log when we cannot read it."""
        if not (self._problem and sample.xid_events):
            return []
        matches = (self._classifier.match_xid(event.code, event.gpu) for event in sample.xid_events)
        found = [match for match in matches if match]
        with open_transaction(self._store, sample.boot_id) as transaction:
            position = _position(transaction)
            position.from_nvml = dict(Counter(position.from_nvml) + Counter(map(_xid_key, found)))
            write_cursor(transaction.state, "kernel", position)
            return _record(transaction, found, gpus)

    def close(self) -> None:
        with self._mutex:
            self._log.close()

    def _note_access(self, transaction: Transaction, problem: str | None) -> None:
        findings = [finding("kernel_log_unreadable", evidence=[problem])] if problem else []
        transaction.settle("kernel", findings, lambda condition: condition.cause == "kernel_log_unreadable")

    def _classify(self, records: list[KernelRecord], sample: HostSample) -> _Matches:
        with self._store.reading() as state:
            known = _position(Transaction(state, 0, sample.boot_id)).sequence
        messages = {record.message for record in records if record.message and record.sequence > known}
        return {message: self._classifier.match_kernel(message, sample.pci_paths) for message in messages}


def _record_news(
    transaction: Transaction,
    records: list[KernelRecord],
    matches: _Matches,
    gpus: Sequence[Gpu],
    sample: HostSample,
    *,
    at_end: bool,
) -> list[KernelFinding]:
    position = _position(transaction)
    history, found, lost = not position.caught_up, [], 0
    for record in records:
        if record.sequence <= position.sequence:
            continue
        if position.sequence >= 0:
            lost += record.sequence - position.sequence - 1
        position.sequence = record.sequence
        match = matches.get(record.message)
        if match and position.from_nvml.get(_xid_key(match)):
            position.from_nvml[_xid_key(match)] -= 1
        elif match:
            found.append((record, match if match.gpu else located(match, gpus)))
    position.caught_up = position.caught_up or at_end
    write_cursor(transaction.state, "kernel", position)
    if history:
        _record_history(transaction, found, sample)
        return []
    if lost:
        transaction.state.count("kernel_records_lost", lost)
    return _record(transaction, [match for _, match in found], gpus)


def _position(transaction: Transaction) -> _Position:
    stored = read_cursor(transaction.state, "kernel", _Position)
    if stored and stored.boot_id == transaction.boot_id:
        return stored
    # If gpuwatchd ran here in an earlier boot, every message of this boot is new and not merely history.
    return _Position(boot_id=transaction.boot_id, caught_up=stored is not None)


def _xid_key(found: KernelFinding) -> str:
    return f"{found.gpu} {found.xid}"


def _collapsed(findings: Iterable[KernelFinding]) -> list[KernelFinding]:
    """One finding for each kind of message on each GPU, in the order of their last occurrences."""
    kinds: dict[tuple[object, ...], KernelFinding] = {}
    for found in findings:
        key = (found.gpu, found.rule, found.xid)
        earlier = kinds.pop(key, None)
        kinds[key] = replace(found, count=earlier.count + 1) if earlier else found
    return list(kinds.values())


def _record_history(
    transaction: Transaction, found: list[tuple[KernelRecord, KernelFinding]], sample: HostSample
) -> None:
    uptimes = {(match.gpu, match.rule, match.xid): record.uptime_seconds for record, match in found}
    for match in _collapsed(match for _, match in found):
        uptime = uptimes[match.gpu, match.rule, match.xid]
        age = max(0.0, (sample.uptime_seconds or uptime) - uptime)
        then = Transaction(transaction.state, transaction.now - age, transaction.boot_id)
        then.note("failure", match, "kernel", reason="from before gpuwatchd first read the kernel's log")


def _record(
    transaction: Transaction, findings: list[KernelFinding], gpus: Sequence[Gpu]
) -> list[KernelFinding]:
    collapsed = _collapsed(findings)
    occurred: list[Finding] = [found for found in collapsed if not found.recovered]
    note_occurrences(transaction, "kernel", occurred)
    for found in collapsed:
        if found.recovered:
            _note_recovery(transaction, found)
        if condition := lasting(found, gpus):
            _raise(transaction, condition)
    return collapsed


def _raise(transaction: Transaction, found: KernelFinding) -> None:
    found = replace(found, subject="")
    current = transaction.state.conditions.get(condition_key(found, "kernel"))
    escalates_at = current.escalates_at if current else None
    if found.recovering and found.severity == "critical":
        found, escalates_at = (
            replace(found, severity="warning"),
            escalates_at or transaction.now + _RECOVERY_SECONDS,
        )
    count = found.count + (current.count if current else 0)
    # A less severe message does not replace a more severe one, and neither does a recovery message.
    keep = current and (
        found.recovered or SEVERITIES.index(current.severity) > SEVERITIES.index(found.severity)
    )
    shown: Finding = current if current and keep else found
    transaction.raise_condition(
        replace(shown, count=count), "kernel", cleared_by=clearing_of(shown), escalates_at=escalates_at
    )


def _note_recovery(transaction: Transaction, recovery: KernelFinding) -> None:
    for condition in transaction.conditions("kernel"):
        if recovery.gpu not in (None, condition.gpu):
            continue
        if condition.cause in ("gpu_hang", "firmware_error"):
            transaction.raise_condition(
                replace(condition, severity="warning"), "kernel", cleared_by=condition.cleared_by
            )
        elif recovery.reset:
            transaction.note_reset(condition)
