"""What a reader keeps in the ledger, in a shape of its own."""

from typing import Any, TypeVar

import msgspec

from gpuwatchd.diagnosis.telemetry_trend import Trend
from gpuwatchd.model.records import Bookmark, CrashStreak, IsolationAttempts, Storm
from gpuwatchd.model.state import Ledger

T = TypeVar("T")

STORMS, ISOLATION_ATTEMPTS, CRASH_STREAKS, TREND = "storms", "isolation attempts", "crashing cases", "trend"
# The types of those that contain a Timestamp or a Deadline, so that any process can follow a clock step.
TIMED_TYPES: dict[str, Any] = {
    STORMS: dict[str, Storm],
    ISOLATION_ATTEMPTS: dict[str, IsolationAttempts],
    CRASH_STREAKS: dict[str, CrashStreak],
    TREND: Trend,
}


def read_bookmark(ledger: Ledger, reader: str, kind: type[T]) -> T | None:
    """None for one that is garbled too, so that its reader starts afresh instead of failing for ever."""
    try:
        return msgspec.json.decode(ledger.bookmarks[reader].position, type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write_bookmark(ledger: Ledger, reader: str, position: object) -> None:
    ledger.bookmarks[reader] = Bookmark(reader=reader, position=msgspec.json.encode(position).decode())
