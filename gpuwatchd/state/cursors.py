"""Cursors: positions and other private data that readers keep in the state, each in its own format."""

from typing import Any, TypeVar

import msgspec

from gpuwatchd.diagnosis.fabric.history import FabricHistory
from gpuwatchd.diagnosis.telemetry.trend import Trend
from gpuwatchd.model.card_history import CounterHistory, StoredIsolation
from gpuwatchd.model.holders import HostUse
from gpuwatchd.model.records import (
    CrashStreak,
    Cursor,
    IsolationAttempts,
    KernelPosition,
    Storm,
    Streak,
    WithheldDrain,
)
from gpuwatchd.model.state import State

T = TypeVar("T")

STORMS, ISOLATION_ATTEMPTS, CRASH_STREAKS, TREND = "storms", "isolation attempts", "crashing cases", "trend"
STREAKS, KERNEL, HOLDERS = "streaks", "kernel", "holders"
COUNTERS, ISOLATIONS, FABRIC, BRAKE = "card counters", "isolations", "fabric", "brake"
# The types of the cursors that contain a Timestamp or a Deadline, so that any process can shift them after a
# clock step.
TIMED_TYPES: dict[str, Any] = {
    STORMS: dict[str, Storm],
    ISOLATION_ATTEMPTS: dict[str, IsolationAttempts],
    CRASH_STREAKS: dict[str, CrashStreak],
    TREND: Trend,
    STREAKS: dict[str, Streak],
    HOLDERS: HostUse,
    COUNTERS: dict[str, CounterHistory],
    ISOLATIONS: list[StoredIsolation],
    FABRIC: FabricHistory,
    BRAKE: WithheldDrain,
}


def read_cursor(state: State, reader: str, kind: type[T]) -> T | None:
    """Decode a cursor. Return None if it is missing or garbled, so that its reader can start afresh."""
    try:
        return msgspec.json.decode(state.bookmarks[reader].position, type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write_cursor(state: State, reader: str, position: object) -> None:
    state.bookmarks[reader] = Cursor(reader=reader, position=msgspec.json.encode(position).decode())


def kernel_position(state: State, boot_id: str | None) -> KernelPosition:
    stored = read_cursor(state, KERNEL, KernelPosition)
    if stored and stored.boot_id == boot_id:
        return stored
    # If gpuwatchd ran here in an earlier boot, every message of this boot is new and not merely history.
    return KernelPosition(boot_id=boot_id, caught_up=stored is not None)
