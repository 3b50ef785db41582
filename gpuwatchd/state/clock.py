"""Keeping stored ages and deadlines true when the wall clock is stepped."""

import logging
import time
from functools import cache

from msgspec import Struct

from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.state import State
from gpuwatchd.model.timestamps import shifted
from gpuwatchd.state.cursors import TIMED_TYPES, read_cursor, write_cursor
from gpuwatchd.state.storage.schema import RECORD_TABLES

logger = logging.getLogger(__name__)

# NTP's gradual corrections move the wall clock and the boot clock alike, so only a step separates them.
_SMALLEST_STEP_SECONDS = 2.0
_READ_TOGETHER_SECONDS = 0.1


class _BootTime(Struct, frozen=True):
    boot_id: str | None
    # When the wall clock says that the machine booted.
    booted: float


def follow_clock(state: State) -> float:
    """Return the time. If the clock was stepped since any process last checked, shift stored times too."""
    now, booted = _read_clocks()
    last = read_cursor(state, "clock", _BootTime)
    if last and last.boot_id == _this_boot():
        step = booted - last.booted
        if abs(step) < _SMALLEST_STEP_SECONDS:
            return now
        logger.warning("the clock was stepped by %+.0f s; stored ages and deadlines follow it", step)
        shift_times(state, step, now)
    elif _newest_time(state) > now:
        # This boot's clock is behind the last one's, and no probe could come after a fault in the future.
        shift_times(state, 0, now)
    write_cursor(state, "clock", _BootTime(_this_boot(), booted))
    return now


def _newest_time(state: State) -> float:
    times = (
        *(each.last_seen for each in state.conditions.values()),
        *(each.evidence_since or 0.0 for each in state.gpus.values()),
    )
    return max(times, default=0.0)


def _read_clocks() -> tuple[float, float]:
    while True:
        uptime, now = time.clock_gettime(time.CLOCK_BOOTTIME), time.time()
        # A delay between the two reads would look like a step, so read again after one.
        if time.clock_gettime(time.CLOCK_BOOTTIME) - uptime < _READ_TOGETHER_SECONDS:
            return now, now - uptime


@cache
def _this_boot() -> str | None:
    return boot_id("")


def shift_times(state: State, step: float, now: float) -> None:
    """Move every stored Timestamp and Deadline by `step` seconds."""
    for name, kind in RECORD_TABLES.items():
        table = getattr(state, name)
        table.update({key: shifted(record, kind, step, now) for key, record in table.items()})
    for reader, kind in TIMED_TYPES.items():
        if position := read_cursor(state, reader, kind):
            write_cursor(state, reader, shifted(position, kind, step, now))
