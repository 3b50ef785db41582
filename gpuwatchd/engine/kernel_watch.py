"""Following the kernel's log, and passing its GPU messages to the state machine."""

import threading
import time
from collections.abc import Sequence

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.kernel_events import located
from gpuwatchd.diagnosis.logs import Classifier, KernelFinding
from gpuwatchd.host.kmsg import KernelLog, KernelRecord
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.state.conditions.evidence import KernelLine, KernelLogRead, KernelLogUnreadable, XidsReported
from gpuwatchd.state.cursors import kernel_position
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.transaction import open_transaction

# The backlog found at start-up is read whole, since the first verdict depends on it.
_BACKLOG_BATCH_RECORDS = 20_000
_BATCHES_A_POLL = 50
# A later burst is taken in slices, with the host's readings in between.
_BATCH_RECORDS = 2000
_SLICE_SECONDS = 0.5


class KernelWatch:
    """Follows the kernel log, classifies its messages and has them recorded."""

    def __init__(self, configuration: Configuration, store: Store, classifier: Classifier) -> None:
        self._log = KernelLog(configuration.sysroot)
        self._settings = configuration.settings
        self._store = store
        self._classifier = classifier
        self._mutex = threading.Lock()
        # Why the log cannot be read, with "" for not tried yet.
        self._problem: str | None = ""
        self._behind = False
        self._sample: HostSample | None = None

    def poll(self, gpus: Sequence[Gpu], sample: HostSample) -> list[KernelFinding]:
        """Record the new messages, and return the findings that are current and not merely history."""
        live: list[KernelFinding] = []
        with self._mutex:
            backlog, deadline = self._problem is not None, time.monotonic() + _SLICE_SECONDS
            limit = _BACKLOG_BATCH_RECORDS if backlog else _BATCH_RECORDS
            # Silence is news too, once for each sample: a reset has not ended, or a pause left no lines.
            is_due, self._sample = sample is not self._sample, sample
            for _ in range(_BATCHES_A_POLL):
                try:
                    records, problem = self._log.read(limit), None
                except OSError as error:
                    records, problem = [], f"{self._log.path}: {error.strerror}"
                behind = len(records) >= limit
                if problem is None and (records or is_due or self._problem is not None or self._behind):
                    live += self._record(records, gpus, sample, at_end=not behind)
                elif problem and problem != self._problem:
                    with open_transaction(self._store, sample.boot_id) as transaction:
                        transaction.apply(KernelLogUnreadable(problem))
                self._problem, self._behind = problem, behind
                if not behind or (not backlog and time.monotonic() > deadline):
                    break
        return live

    def take_xids(self, gpus: Sequence[Gpu], sample: HostSample) -> list[KernelFinding]:
        """Record NVML's Xid events, which replace the kernel log when we cannot read it."""
        if not self._problem:
            return []
        matches = (self._classifier.match_xid(event.code, event.gpu) for event in sample.xid_events)
        found = [match for match in matches if match]
        with open_transaction(self._store, sample.boot_id) as transaction:
            transaction.apply(XidsReported(found, gpus, self._settings))
        return found

    def close(self) -> None:
        with self._mutex:
            self._log.close()

    def _record(
        self, records: Sequence[KernelRecord], gpus: Sequence[Gpu], sample: HostSample, *, at_end: bool
    ) -> list[KernelFinding]:
        with self._store.reading() as state:
            position = kernel_position(state, sample.boot_id)
        new = [record for record in records if record.sequence > position.sequence]
        # Classified outside the transaction, for which a pause would have to wait.
        messages = dict.fromkeys(record.message for record in new if record.message)
        matches = {message: self._classifier.match_kernel(message, sample.pci_paths) for message in messages}
        read = KernelLogRead(
            lines=[KernelLine(each.sequence, each.uptime_seconds, matches.get(each.message)) for each in new],
            at_end=at_end,
            gpus=gpus,
            uptime_seconds=sample.uptime_seconds,
            settings=self._settings,
        )
        with open_transaction(self._store, sample.boot_id) as transaction:
            transaction.apply(read)
        return [located(found, gpus) for found in matches.values() if found and position.caught_up]
