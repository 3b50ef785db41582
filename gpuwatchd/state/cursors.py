"""Cursors: positions and other private data that readers keep in the state, each in its own format."""

from typing import Any, TypeVar

import msgspec

from gpuwatchd.diagnosis.telemetry_trend import Trend
from gpuwatchd.model.records import CrashStreak, Cursor, IsolationAttempts, Storm
from gpuwatchd.model.state import State

T = TypeVar("T")

STORMS, ISOLATION_ATTEMPTS, CRASH_STREAKS, TREND = "storms", "isolation attempts", "crashing cases", "trend"
# The types of the cursors that contain a Timestamp or a Deadline, so that any process can shift them after a
# clock step.
TIMED_TYPES: dict[str, Any] = {
    STORMS: dict[str, Storm],
    ISOLATION_ATTEMPTS: dict[str, IsolationAttempts],
    CRASH_STREAKS: dict[str, CrashStreak],
    TREND: Trend,
}


def read_cursor(state: State, reader: str, kind: type[T]) -> T | None:
    """Decode a cursor. Return None if it is missing or garbled, so that its reader can start afresh."""
    try:
        return msgspec.json.decode(state.bookmarks[reader].position, type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write_cursor(state: State, reader: str, position: object) -> None:
    state.bookmarks[reader] = Cursor(reader=reader, position=msgspec.json.encode(position).decode())
