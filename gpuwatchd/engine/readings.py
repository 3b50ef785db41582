"""Recording a sample of the host in the state."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.gpu_states import WORKING, state_finding
from gpuwatchd.diagnosis.telemetry import Trend, judge_telemetry
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Condition
from gpuwatchd.state.cursors import TREND, read_cursor, write_cursor
from gpuwatchd.state.pauses import maintenance_pause
from gpuwatchd.state.transaction import Transaction

# The kernel reports a fault before the readings show it, so an early good reading proves nothing.
_KERNEL_FAULT_MINIMUM_SECONDS = 300


def record_sample(
    transaction: Transaction, gpus: Sequence[Gpu], sample: HostSample, settings: Settings
) -> None:
    _record_states(transaction, gpus, sample)
    verdict = judge_telemetry(
        sample, read_cursor(transaction.state, TREND, Trend) or Trend(), settings.thresholds
    )
    write_cursor(transaction.state, TREND, verdict.trend)

    def assessed(condition: Condition) -> bool:
        return (condition.gpu, condition.cause) in verdict.assessed

    transaction.settle("telemetry", verdict.findings, assessed)
    working = {gpu.id for gpu in gpus if gpu.state in WORKING}
    for condition in transaction.conditions("kernel"):
        judged = assessed(condition) or (condition.cause == "gpu_lost" and condition.gpu in working)
        confirmed = any(
            (found.gpu, found.cause) == (condition.gpu, condition.cause) for found in verdict.findings
        )
        settled = (
            condition.boot_id != transaction.boot_id
            or transaction.now - condition.last_seen > _KERNEL_FAULT_MINIMUM_SECONDS
        )
        if "reading" in condition.cleared_by and judged and settled and not confirmed:
            transaction.clear(condition, "a good reading")
    _record_passing_of_time(transaction, settings)


def _record_states(transaction: Transaction, gpus: Sequence[Gpu], sample: HostSample) -> None:
    hung_since = {
        each.gpu: each.since for each in transaction.conditions("inventory") if each.cause == "gpu_hang"
    }
    watched = [gpu for gpu in gpus if not maintenance_pause(transaction.state.holds.values(), gpu)]
    findings = [
        found
        for gpu in watched
        if (found := state_finding(gpu, sample, transaction.now - hung_since.get(gpu.id, transaction.now)))
    ]
    # A GPU that is now broken in another way has that finding in place of the old one.
    judged = {gpu.id for gpu in watched if gpu.state in WORKING}
    judged |= {found.gpu or "" for found in findings if found.severity == "critical"}
    transaction.settle("inventory", findings, lambda condition: condition.gpu in judged)


def _record_passing_of_time(transaction: Transaction, settings: Settings) -> None:
    for condition in transaction.conditions():
        rebooted = condition.boot_id != transaction.boot_id
        if rebooted and "reboot" in condition.cleared_by:
            transaction.clear(condition, "a reboot")
        elif condition.expires_at is not None and transaction.now >= condition.expires_at:
            transaction.clear(condition, "it ran out")
        elif (
            "quiet" in condition.cleared_by
            and transaction.now - condition.last_seen > settings.logs.quiet_period
        ):
            transaction.clear(condition, f"{settings.logs.quiet_period} without it")
        elif condition.escalates_at is not None and transaction.now >= condition.escalates_at:
            unrecovered = replace(condition, severity="critical")
            transaction.raise_condition(unrecovered, condition.source, cleared_by=condition.cleared_by)
        elif rebooted:
            transaction.note_reset(condition)
