"""Entering a sample of the host in the ledger."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.gpu_states import WORKING, state_finding
from gpuwatchd.diagnosis.telemetry import Trend, judge_telemetry
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Condition
from gpuwatchd.state.conditions.transaction import Book
from gpuwatchd.state.cursors import TREND, read_bookmark, write_bookmark
from gpuwatchd.state.pauses import maintenance_hold

# The kernel reports a fault before the readings show it, so an early good reading proves nothing.
_KERNEL_FAULT_MINIMUM_SECONDS = 300


def record_sample(book: Book, gpus: Sequence[Gpu], sample: HostSample, settings: Settings) -> None:
    _record_states(book, gpus, sample)
    verdict = judge_telemetry(
        sample, read_bookmark(book.ledger, TREND, Trend) or Trend(), settings.thresholds
    )
    write_bookmark(book.ledger, TREND, verdict.trend)

    def assessed(condition: Condition) -> bool:
        return (condition.gpu, condition.cause) in verdict.assessed

    book.settle("telemetry", verdict.findings, assessed)
    working = {gpu.id for gpu in gpus if gpu.state in WORKING}
    for condition in book.conditions("kernel"):
        judged = assessed(condition) or (condition.cause == "gpu_lost" and condition.gpu in working)
        confirmed = any(
            (found.gpu, found.cause) == (condition.gpu, condition.cause) for found in verdict.findings
        )
        settled = (
            condition.boot_id != book.boot_id
            or book.now - condition.last_seen > _KERNEL_FAULT_MINIMUM_SECONDS
        )
        if "reading" in condition.cleared_by and judged and settled and not confirmed:
            book.clear(condition, "a good reading")
    _record_passing_of_time(book, settings)


def _record_states(book: Book, gpus: Sequence[Gpu], sample: HostSample) -> None:
    hung_since = {each.gpu: each.since for each in book.conditions("inventory") if each.cause == "gpu_hang"}
    watched = [gpu for gpu in gpus if not maintenance_hold(book.ledger.holds.values(), gpu)]
    findings = [
        found
        for gpu in watched
        if (found := state_finding(gpu, sample, book.now - hung_since.get(gpu.id, book.now)))
    ]
    # A GPU that is now broken in another way has that finding in place of the old one.
    judged = {gpu.id for gpu in watched if gpu.state in WORKING}
    judged |= {found.gpu or "" for found in findings if found.severity == "critical"}
    book.settle("inventory", findings, lambda condition: condition.gpu in judged)


def _record_passing_of_time(book: Book, settings: Settings) -> None:
    for condition in book.conditions():
        rebooted = condition.boot_id != book.boot_id
        if rebooted and "reboot" in condition.cleared_by:
            book.clear(condition, "a reboot")
        elif condition.expires_at is not None and book.now >= condition.expires_at:
            book.clear(condition, "it ran out")
        elif "quiet" in condition.cleared_by and book.now - condition.last_seen > settings.logs.quiet_period:
            book.clear(condition, f"{settings.logs.quiet_period} without it")
        elif condition.escalates_at is not None and book.now >= condition.escalates_at:
            unrecovered = replace(condition, severity="critical")
            book.hold(unrecovered, condition.source, cleared_by=condition.cleared_by)
        elif rebooted:
            book.note_reset(condition)
