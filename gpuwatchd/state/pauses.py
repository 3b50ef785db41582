"""Pauses: named requests to stay off one GPU or the whole host, stored as `Hold` records."""

from collections.abc import Iterable

from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Event, Hold
from gpuwatchd.model.state import State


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
