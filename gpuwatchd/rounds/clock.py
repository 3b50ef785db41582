"""Keeping stored ages and deadlines true when the wall clock is stepped."""

import logging
import time
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.diagnosis.telemetry_trend import Spell, Trend
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.ledger import Ledger
from gpuwatchd.rounds.bookmarks import read_bookmark, write_bookmark

logger = logging.getLogger(__name__)

# NTP's gradual corrections move both clocks alike, so only a step parts them.
_SMALLEST_STEP_SECONDS = 2.0
_READ_TOGETHER_SECONDS = 0.1
# The bookmarks that map keys to records with a time in them, and that time's name.
_TIMED_BOOKMARKS = {"storms": "noted", "isolation attempts": "not_before", "crashing cases": "until"}


class _Setting(Struct, frozen=True):
    boot_id: str | None
    # When the wall clock says that the machine booted.
    booted: float


def follow_clock(ledger: Ledger) -> float:
    """Return the time. If the clock was stepped since any process last looked, step the ledger with it."""
    now, booted = _read_clocks()
    last = read_bookmark(ledger, "clock", _Setting)
    if last and last.boot_id == _this_boot():
        step = booted - last.booted
        if abs(step) < _SMALLEST_STEP_SECONDS:
            return now
        logger.warning("the clock was stepped by %+.0f s; stored ages and deadlines follow it", step)
        _shift(ledger, step, now)
    write_bookmark(ledger, "clock", _Setting(_this_boot(), booted))
    return now


def _read_clocks() -> tuple[float, float]:
    while True:
        uptime, now = time.clock_gettime(time.CLOCK_BOOTTIME), time.time()
        # A process that was held up between the two would take that for a step.
        if time.clock_gettime(time.CLOCK_BOOTTIME) - uptime < _READ_TOGETHER_SECONDS:
            return now, now - uptime


@cache
def _this_boot() -> str | None:
    return boot_id("")


def _shift(ledger: Ledger, step: float, now: float) -> None:
    def moved(record: Any, past: tuple[str, ...], deadlines: tuple[str, ...] = ()) -> Any:
        times = {name: at + step for name in past + deadlines if (at := getattr(record, name)) is not None}
        # What an earlier boot stored by a right clock must not end up in the future.
        return replace(record, **{name: min(at, now) if name in past else at for name, at in times.items()})

    for table, past, deadlines in (
        (ledger.conditions, ("since", "last_seen"), ("escalates_at", "expires_at")),
        (ledger.probes, ("finished", "last_passed"), ()),
        (ledger.baselines, ("taken", "measured", "ended", "stack_changed"), ()),
        (ledger.holds, ("since",), ("until",)),
    ):
        table.update({key: moved(record, past, deadlines) for key, record in table.items()})
    for reader, name in _TIMED_BOOKMARKS.items():
        if records := read_bookmark(ledger, reader, dict[str, dict[str, Any]]):
            shifted = {key: each | {name: each.get(name, 0) + step} for key, each in records.items()}
            write_bookmark(ledger, reader, shifted)
    if trend := read_bookmark(ledger, "trend", Trend):
        write_bookmark(ledger, "trend", _shifted_trend(trend, step))


def _shifted_trend(trend: Trend, step: float) -> Trend:
    gpus = {}
    for gpu, before in trend.gpus.items():
        counters = {
            name: replace(each, seen=each.seen + step, rises=tuple((at + step, n) for at, n in each.rises))
            for name, each in before.counters.items()
        }
        spell = before.slowdown and Spell(before.slowdown.since + step, before.slowdown.seen + step)
        gpus[gpu] = replace(before, counters=counters, slowdown=spell)
    return replace(trend, gpus=gpus)
