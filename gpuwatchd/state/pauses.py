"""Pauses: named requests to stay off one GPU or the whole host, stored as `Hold` records."""

from collections.abc import Iterable
from pathlib import Path

from gpuwatchd.host.jobs import process_start, slurm_job_exists
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Event, Hold
from gpuwatchd.model.state import State
from gpuwatchd.state.transaction import Transaction

# A prolog pauses before its job has any process.
_JOB_START_SECONDS = 60


def pause_of(holds: Iterable[Hold], gpu: Gpu) -> Hold | None:
    return next((hold for hold in holds if hold.gpu in (None, gpu.id, gpu.parent)), None)


def maintenance_pause(holds: Iterable[Hold], gpu: Gpu | None = None) -> Hold | None:
    """An operator's pause of the host or of `gpu`, during which a driver may be unloaded."""
    places = (None, gpu.id, gpu.parent) if gpu else (None,)
    return next((hold for hold in holds if not hold.for_job and hold.gpu in places), None)


def describe_pause(hold: Hold) -> str:
    return f"paused by {hold.by} as {hold.name!r}" + (f": {hold.reason}" if hold.reason else "")


def start_pause(state: State, hold: Hold) -> None:
    state.holds[hold.key] = hold
    state.new_events.append(
        Event(time=hold.since, kind="paused", gpu=hold.gpu, by=hold.by, reason=describe_pause(hold))
    )


def end_pause(transaction: Transaction, hold: Hold, why: str, by: str | None = None) -> None:
    del transaction.state.holds[hold.key]
    event = Event(time=transaction.now, kind="resumed", gpu=hold.gpu, by=by, reason=f"{hold.name!r} {why}")
    transaction.state.new_events.append(event)


def expire_pauses(transaction: Transaction, sysroot: Path) -> None:
    for hold in list(transaction.state.holds.values()):
        if hold.until is not None and hold.until <= transaction.now:
            end_pause(transaction, hold, "ran out")
        elif hold.for_job and (
            hold.boot_id != transaction.boot_id or not _job_lives(hold, transaction.now, sysroot)
        ):
            end_pause(transaction, hold, "ended with its job")


def _job_lives(hold: Hold, now: float, sysroot: Path) -> bool:
    if hold.pid is not None:
        return process_start(hold.pid) == hold.pid_started
    return now - hold.since < _JOB_START_SECONDS or slurm_job_exists(sysroot, hold.slurm_job or "")
