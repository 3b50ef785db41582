"""Ending pauses: on request, when their time runs out, and with their jobs."""

from collections.abc import Collection
from pathlib import Path

from gpuwatchd.host.jobs import process_start, slurm_job_exists
from gpuwatchd.model.records import Event, Hold
from gpuwatchd.state.conditions.evidence import MaintenanceEnded
from gpuwatchd.state.transaction import Transaction

# A prolog pauses before its job has any process.
_JOB_START_SECONDS = 60


def end_pause(
    transaction: Transaction, hold: Hold, why: str, by: str | None = None, log_end: int | None = None
) -> None:
    del transaction.state.holds[hold.key]
    if not hold.for_job:
        transaction.apply(MaintenanceEnded(hold, log_end))
    event = Event(time=transaction.now, kind="resumed", gpu=hold.gpu, by=by, reason=f"{hold.name!r} {why}")
    transaction.state.new_events.append(event)


def pauses_without_job(holds: Collection[Hold], sysroot: Path) -> list[Hold]:
    """Those whose process or Slurm job is not running. This reads files, so call it outside a transaction."""
    return [hold for hold in holds if hold.for_job and not _job_is_running(hold, sysroot)]


def expire_pauses(transaction: Transaction, without_job: Collection[Hold]) -> None:
    for hold in list(transaction.state.holds.values()):
        may_be_starting = hold.pid is None and transaction.now - hold.since < _JOB_START_SECONDS
        job_is_over = hold.boot_id != transaction.boot_id or (hold in without_job and not may_be_starting)
        if hold.until is not None and hold.until <= transaction.now:
            end_pause(transaction, hold, "ran out")
        elif hold.for_job and job_is_over:
            end_pause(transaction, hold, "ended with its job")


def _job_is_running(hold: Hold, sysroot: Path) -> bool:
    if hold.pid is not None:
        return process_start(hold.pid) == hold.pid_started
    return slurm_job_exists(sysroot, hold.slurm_job or "")
