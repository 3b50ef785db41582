"""Maintenance: what the kernel logs during an operator's pause is history, unless it is confirmed later.

A line may be read long after it was logged, and the kernel's clock drifts from every other. So a pause is
remembered as a range of the log's sequence numbers. Only one that ran out unwatched is placed by the clock.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct

from gpuwatchd.diagnosis.logs import KernelFinding
from gpuwatchd.model.records import Hold
from gpuwatchd.state.conditions.evidence import MaintenanceBegan, MaintenanceEnded
from gpuwatchd.state.conditions.fabric import restart_counts
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.cursors import STREAKS, read_cursor, write_cursor

_CURSOR = "maintenance"
# Nothing uses them up on a host whose kernel log is never read.
_WINDOWS_KEPT = 64
# A running daemon notices within this time that a pause has run out.
_PROMPT_SECONDS = 60
# How far the log's clock may have drifted, as a share of the uptime: 100 ppm is a poor crystal.
_DRIFT = 1e-4


class Window(Struct, frozen=True):
    """The lines that were logged during one pause: those after `after`, up to and including `last`."""

    gpu: str | None
    after: int
    # None means all that are there at the next reading.
    last: int | None = None
    # The start and the end of a pause that ran out, with nobody there to note its last line.
    times: tuple[float, float] | None = None

    def covers(self, gpu: str | None, sequence: int | None) -> bool:
        """A line that names no GPU may be about any. An Xid from NVML has no sequence number."""
        here = gpu is None or self.gpu in (None, gpu)
        return here and (
            sequence is None or (self.after < sequence and (self.last is None or sequence <= self.last))
        )

    def was_open(self, logged_at: float | None, uptime_now: float | None, now: float) -> bool:
        """Whether it had not yet run out when a line was logged, at the uptime `logged_at`."""
        if self.times is None:
            return True
        began, ran_out = self.times
        if logged_at is not None and uptime_now is not None:
            when, slack = now - (uptime_now - logged_at), 1 + _DRIFT * uptime_now
            # The line's number is after the pause's start, so an earlier time is wrong, as after a suspend.
            if when >= began - slack:
                return when <= ran_out + slack
        return now - ran_out <= _PROMPT_SECONDS


class _Record(Struct):
    """What is remembered about this boot's pauses."""

    boot_id: str | None
    # By the key of a pause that is in place: the last line before it.
    starts: dict[str, int] = {}
    # The pauses that have ended, until their lines have been read.
    ended: list[Window] = []
    # What those lines would have raised.
    unconfirmed: list[KernelFinding] = []


def in_maintenance(step: Step, gpu: str | None) -> bool:
    """Whether an operator has paused this GPU. For None, whether any GPU."""
    places = (None, gpu, step.state.card_of(gpu))
    return any(gpu is None or hold.gpu in places for hold in _pauses(step))


def on_start(step: Step, start: MaintenanceBegan) -> None:
    record = _read(step)
    # Pausing again under the same name continues the pause.
    if start.log_end is not None and start.hold.key not in step.state.holds:
        record.starts[start.hold.key] = start.log_end
    write_cursor(step.state, _CURSOR, record)


def on_end(step: Step, end: MaintenanceEnded) -> None:
    record, hold, gpu = _read(step), end.hold, end.hold.gpu
    times = (hold.since, hold.until) if hold.until is not None and hold.until <= step.now else None
    window = Window(gpu, record.starts.pop(hold.key, -1), end.log_end, times)
    record.ended = [*record.ended, window][-_WINDOWS_KEPT:]
    write_cursor(step.state, _CURSOR, record)
    # The operator may have taken over a reset, or a stall, that began before the pause.
    step.cancel_escalations(gpu)
    if gpu is None:
        step.state.bookmarks.pop(STREAKS, None)
        restart_counts(step)


def windows(step: Step) -> list[Window]:
    record = _read(step)
    return [*record.ended, *(Window(hold.gpu, record.starts.get(hold.key, -1)) for hold in _pauses(step))]


def close_windows(step: Step, read_up_to: int | None) -> None:
    """The log has been read to its end, which was at `read_up_to`; or NVML's Xid events have been taken."""
    record = _read(step)
    if record.ended:
        record.ended = [
            each for each in record.ended if read_up_to is not None and (each.last or -1) > read_up_to
        ]
        write_cursor(step.state, _CURSOR, record)


def keep_unconfirmed(step: Step, findings: Iterable[KernelFinding]) -> None:
    record = _read(step)
    ranked = sorted((*record.unconfirmed, *findings), key=lambda found: found.severity == "critical")
    record.unconfirmed = list({(found.gpu, found.cause): found for found in ranked}.values())
    write_cursor(step.state, _CURSOR, record)


def take_unconfirmed(step: Step, card: str, causes: Collection[str] | None) -> list[KernelFinding]:
    """Remove and return what was logged about a card with one of `causes`, or with any for None."""
    if in_maintenance(step, card):
        return []
    record = _read(step)
    taken = [
        each for each in record.unconfirmed if each.gpu == card and (causes is None or each.cause in causes)
    ]
    if taken:
        record.unconfirmed = [each for each in record.unconfirmed if each not in taken]
        write_cursor(step.state, _CURSOR, record)
    return taken


def _pauses(step: Step) -> list[Hold]:
    return [hold for hold in (*step.state.holds.values(), *step.earlier_pauses) if not hold.for_job]


def _read(step: Step) -> _Record:
    stored = read_cursor(step.state, _CURSOR, _Record)
    return stored if stored and stored.boot_id == step.boot_id else _Record(step.boot_id)
