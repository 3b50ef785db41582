"""What a reader keeps in the state, in a shape of its own."""

from typing import Any, TypeVar

import msgspec

from gpuwatchd.diagnosis.telemetry_trend import Trend
from gpuwatchd.model.records import CrashStreak, Cursor, IsolationAttempts, Storm
from gpuwatchd.model.state import State

T = TypeVar("T")

STORMS, ISOLATION_ATTEMPTS, CRASH_STREAKS, TREND = "storms", "isolation attempts", "crashing cases", "trend"
# The types of those that contain a Timestamp or a Deadline, so that any process can follow a clock step.
TIMED_TYPES: dict[str, Any] = {
    STORMS: dict[str, Storm],
    ISOLATION_ATTEMPTS: dict[str, IsolationAttempts],
    CRASH_STREAKS: dict[str, CrashStreak],
    TREND: Trend,
}


def read_cursor(state: State, reader: str, kind: type[T]) -> T | None:
    """None for one that is garbled too, so that its reader starts afresh instead of failing for ever."""
    try:
        return msgspec.json.decode(state.bookmarks[reader].position, type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write_cursor(state: State, reader: str, position: object) -> None:
    state.bookmarks[reader] = Cursor(reader=reader, position=msgspec.json.encode(position).decode())
