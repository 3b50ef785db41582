"""The history's limits, which are stored with it so that a command with other settings prunes nothing."""

import sqlite3
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import asdict

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.records import Cursor
from gpuwatchd.model.state import State
from gpuwatchd.state.storage.history import has_events_too_old, used_bytes

# By the keys of the [history] table.
Limits = dict[str, float]

_CURSOR = "history limits"
_DEFAULTS = HistorySettings()
_LONGEST_AGE = Duration.parse("3650d")


def named_limits(history: HistorySettings, named: Collection[str]) -> Limits:
    """The limits that were chosen: those in `named`, and any other that is not its default."""
    return {
        key: float(value)
        for key, value in asdict(history).items()
        if key in named or value != getattr(_DEFAULTS, key)
    }


def settle_limits(
    state: State, connection: sqlite3.Connection, changes: Mapping[str, float], now: float
) -> HistorySettings:
    """Store `changes` over the stored limits, and return all that are in force."""
    limits = {**(_stored(state) or _fitting(connection, now)), **changes}
    state.bookmarks[_CURSOR] = Cursor(reader=_CURSOR, position=msgspec.json.encode(limits).decode())
    return HistorySettings(max_age=Duration(limits["max_age"]), max_size_mib=int(limits["max_size_mib"]))


def _stored(state: State) -> Limits | None:
    try:
        limits = msgspec.json.decode(state.bookmarks[_CURSOR].position, type=Limits)
    except (KeyError, msgspec.DecodeError):
        return None
    return limits if limits.get("max_age", 0) > 0 and limits.get("max_size_mib", 0) >= 1 else None


def _fitting(connection: sqlite3.Connection, now: float) -> Limits:
    """The limits of a database that has none stored: the defaults, unless its history shows wider ones."""
    age = _LONGEST_AGE if has_events_too_old(connection, _DEFAULTS, now) else _DEFAULTS.max_age
    used_mib = used_bytes(connection) / (1 << 20)
    size = 2 * int(used_mib) if used_mib > _DEFAULTS.max_size_mib else _DEFAULTS.max_size_mib
    return {"max_age": float(age), "max_size_mib": float(size)}
