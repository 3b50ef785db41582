"""The kernel's GPU messages, each of which counts exactly once."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.kernel_events import clearing_of, lasting, located
from gpuwatchd.diagnosis.logs import KernelFinding
from gpuwatchd.model.findings import SEVERITIES, Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import condition_key
from gpuwatchd.state.conditions import error_totals, forerunners, maintenance
from gpuwatchd.state.conditions.evidence import KernelLine, KernelLogRead, KernelLogUnreadable, XidsReported
from gpuwatchd.state.conditions.faults import follow_faults, require_new_probes
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.cursors import KERNEL, kernel_position, write_cursor
from gpuwatchd.state.journal import Journal
from gpuwatchd.state.storms import note_occurrences

# A reset usually ends within this time. Calling the GPU failed at its start would drain a node for nothing.
_RECOVERY_SECONDS = 30
_UNREADABLE = "kernel_log_unreadable"


class _Message(NamedTuple):
    """A finding, and its place in the log. An Xid from NVML has none."""

    found: KernelFinding
    sequence: int | None = None
    uptime_seconds: float | None = None


def on_log(step: Step, read: KernelLogRead) -> None:
    step.follow_readings("kernel", (), lambda condition: condition.cause == _UNREADABLE)
    position = kernel_position(step.state, step.boot_id)
    is_history, lines, lost = not position.caught_up, [], 0
    for line in read.lines:
        if line.sequence <= position.sequence:
            continue
        if position.sequence >= 0:
            lost += line.sequence - position.sequence - 1
        position.sequence = line.sequence
        if line.found and position.from_nvml.get(_xid_key(line.found)):
            position.from_nvml[_xid_key(line.found)] -= 1
        elif line.found:
            lines.append(line._replace(found=located(line.found, read.gpus)))
    position.caught_up = position.caught_up or read.at_end
    write_cursor(step.state, KERNEL, position)
    lines = forerunners.with_confirmed(step, lines)
    if is_history:
        _note_history(step, lines, read.uptime_seconds)
    else:
        if lost:
            step.state.count("kernel_records_lost", lost)
        messages = [_Message(found, sequence, uptime) for sequence, uptime, found in lines if found]
        _take(step, messages, read.gpus, read.uptime_seconds, read.settings)
    if read.at_end:
        maintenance.close_windows(step, position.sequence)
        _escalate_unrecovered(step)
    follow_faults(step, read.settings)


def on_unreadable_log(step: Step, failure: KernelLogUnreadable) -> None:
    step.follow_readings("kernel", [finding(_UNREADABLE, evidence=[failure.problem])], lambda _: False)


def on_xids(step: Step, report: XidsReported) -> None:
    if report.findings:
        position = kernel_position(step.state, step.boot_id)
        position.from_nvml = dict(Counter(position.from_nvml) + Counter(map(_xid_key, report.findings)))
        write_cursor(step.state, KERNEL, position)
        _take(step, [_Message(found) for found in report.findings], report.gpus, None, report.settings)
    maintenance.close_windows(step, None)
    _escalate_unrecovered(step)
    follow_faults(step, report.settings)


def confirm(step: Step, card: str, causes: Collection[str]) -> None:
    """A reading or a probe shows `causes`, so raise what the kernel logged about them during maintenance."""
    for found in maintenance.take_unconfirmed(step, card, causes):
        _raise(step, replace(found, recovering=False))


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


def _note_history(step: Step, lines: Sequence[KernelLine], uptime_now: float | None) -> None:
    uptimes = {(found.gpu, found.rule, found.xid): uptime for _, uptime, found in lines if found}
    for found in _collapsed(line.found for line in lines if line.found):
        uptime = uptimes[found.gpu, found.rule, found.xid]
        then = Journal(step.state, step.now - max(0.0, (uptime_now or uptime) - uptime), step.boot_id)
        then.note("failure", found, "kernel", reason="from before gpuwatchd first read the kernel's log")


def _take(
    step: Step,
    messages: Sequence[_Message],
    gpus: Sequence[Gpu],
    uptime_now: float | None,
    settings: Settings,
) -> None:
    for found in _collapsed(each.found for each in messages if each.found.record_only):
        note_occurrences(step, "kernel", [found], uncounted_because=f"the rule {found.rule} is record-only")
    messages = [each for each in messages if not each.found.record_only]
    windows = maintenance.windows(step) if messages else []

    def is_maintenance(message: _Message) -> bool:
        return any(
            window.covers(message.found.gpu, message.sequence)
            and window.was_open(message.uptime_seconds, uptime_now, step.now)
            for window in windows
        )

    # In order, since a reset during a pause comes after the error that called for it. Each GPU is taken by
    # itself, or one GPU's pause would cut another's storm into single lines.
    by_gpu = sorted(messages, key=lambda message: message.found.gpu or "") if windows else messages
    for during, group in groupby(by_gpu, is_maintenance):
        findings = _collapsed(message.found for message in group)
        (_take_from_maintenance if during else _take_live)(step, findings, gpus, settings)


def _take_live(
    step: Step, findings: Sequence[KernelFinding], gpus: Sequence[Gpu], settings: Settings
) -> None:
    note_occurrences(step, "kernel", [found for found in findings if not found.recovered])
    for position, found in enumerate(findings):
        if found.recovered:
            _note_recovery(step, found, findings[position + 1 :], settings)
        if condition := lasting(found, gpus):
            _raise(step, condition)


def _take_from_maintenance(
    step: Step, findings: Sequence[KernelFinding], gpus: Sequence[Gpu], settings: Settings
) -> None:
    occurred = [found for found in findings if not found.recovered]
    note_occurrences(step, "kernel", occurred, uncounted_because="logged during maintenance")
    for position, found in enumerate(findings):
        if found.recovered:
            _note_recovery(step, found, findings[position + 1 :], settings)
        elif found.gpu and (condition := lasting(found, gpus)):
            maintenance.keep_unconfirmed(step, [condition])
            if condition.severity != "notice":
                require_new_probes(step, found.gpu)


def _raise(step: Step, found: KernelFinding) -> None:
    found = replace(found, subject="")
    current = step.state.conditions.get(condition_key(found, "kernel"))
    escalates_at = current.escalates_at if current and current.boot_id == step.boot_id else None
    if found.recovering and found.severity == "critical":
        found, escalates_at = replace(found, severity="warning"), escalates_at or step.now + _RECOVERY_SECONDS
    count = found.count + (current.count if current else 0)
    # A less severe message does not replace a more severe one, and neither does a recovery message.
    keep = current and (
        found.recovered or SEVERITIES.index(current.severity) > SEVERITIES.index(found.severity)
    )
    shown: Finding = current if current and keep else found
    step.raise_condition(
        replace(shown, count=count), "kernel", cleared_by=clearing_of(shown), escalates_at=escalates_at
    )
    if found.gpu and error_totals.is_uncorrectable_error(found):
        error_totals.keep_next_reading(step, found.gpu)


def _note_recovery(
    step: Step, recovery: KernelFinding, later: Sequence[KernelFinding], settings: Settings
) -> None:
    if recovery.reset:
        # An error that is read together with its reset is a fault too, and counts towards a repeat.
        follow_faults(step, settings)
    erred_again = any(
        each.gpu == recovery.gpu and error_totals.is_uncorrectable_error(each) for each in later
    )
    if recovery.reset and recovery.gpu and not erred_again:
        error_totals.end_by_reset(step, recovery.gpu)
    for condition in step.conditions("kernel"):
        if recovery.gpu not in (None, condition.gpu):
            continue
        if condition.cause in ("gpu_hang", "firmware_error"):
            step.raise_condition(
                replace(condition, severity="warning"), "kernel", cleared_by=condition.cleared_by
            )
        elif recovery.reset:
            step.note_reset(condition)


def _escalate_unrecovered(step: Step) -> None:
    """Only once the log has been read to its end, since the recovery may be waiting there."""
    for condition in step.conditions("kernel"):
        if condition.escalates_at is None or step.now < condition.escalates_at:
            continue
        if condition.boot_id != step.boot_id or maintenance.in_maintenance(step, condition.gpu):
            step.amend(replace(condition, escalates_at=None))
        else:
            unrecovered = replace(condition, severity="critical")
            step.raise_condition(unrecovered, "kernel", cleared_by=condition.cleared_by)
