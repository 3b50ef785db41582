"""The table of events, bounded in age and size."""

import sqlite3
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.records import Event

_PRUNED_FRACTION = 0.1
_SETTLED_FRACTION = 0.01
# Age is counted back from a slightly older event, not from now, so that a clock which jumps ahead and is soon
# corrected deletes nothing.
_TOO_OLD = "time < (SELECT max(time) FROM events WHERE time <= ?) - ?"


class EventFilter(Struct, frozen=True, kw_only=True):
    """Which events to select from the history. An empty or None field matches all."""

    since: float | None = None
    until: float | None = None
    gpus: Sequence[str] = ()
    causes: Sequence[str] = ()
    source: str | None = None
    # The newest ones are kept.
    limit: int = 200


def append_events(connection: sqlite3.Connection, events: Iterable[Event]) -> None:
    connection.executemany(
        "INSERT INTO events (time, gpu, cause, source, body) VALUES (?, ?, ?, ?, ?)",
        ((e.time, e.gpu, e.cause, e.source, msgspec.json.encode(e).decode()) for e in events),
    )


def prune_events(connection: sqlite3.Connection, limits: HistorySettings, now: float) -> None:
    connection.execute(f"DELETE FROM events WHERE {_TOO_OLD}", _age_parameters(limits, now))
    while used_bytes(connection) > limits.max_size_mib << 20:
        count = connection.execute("SELECT count(*) FROM events").fetchone()[0]
        if not count:
            return
        # Job logs go first: anyone can write those, and must not be able to push a fault out of the history.
        connection.execute(
            "DELETE FROM events WHERE id IN (SELECT id FROM events ORDER BY source IS NOT 'job', id LIMIT ?)",
            (max(1, int(count * _PRUNED_FRACTION)),),
        )


def has_events_too_old(connection: sqlite3.Connection, limits: HistorySettings, now: float) -> bool:
    query = f"SELECT 1 FROM events WHERE {_TOO_OLD} LIMIT 1"
    return bool(connection.execute(query, _age_parameters(limits, now)).fetchall())


def select_events(connection: sqlite3.Connection, wanted: EventFilter) -> list[Event]:
    clauses = ["time >= coalesce(?, time)", "time <= coalesce(?, time)"]
    values: list[object] = [wanted.since, wanted.until]
    sources = [wanted.source] if wanted.source else []
    for column, choices in (("gpu", wanted.gpus), ("cause", wanted.causes), ("source", sources)):
        if choices:
            clauses.append(f"{column} IN ({', '.join('?' * len(choices))})")
            values += choices
    query = f"SELECT CAST(body AS BLOB) FROM events WHERE {' AND '.join(clauses)} ORDER BY id DESC LIMIT ?"
    rows = connection.execute(query, (*values, wanted.limit)).fetchall()
    return [msgspec.json.decode(body or b"", type=Event) for (body,) in reversed(rows)]


def _age_parameters(limits: HistorySettings, now: float) -> tuple[float, float]:
    return now - limits.max_age * _SETTLED_FRACTION, float(limits.max_age)


def used_bytes(connection: sqlite3.Connection) -> int:
    pages, free, size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
