"""The database's tables and the steps that bring an older file up to date."""

import sqlite3
from typing import Any

from gpuwatchd.model.baselines import Baseline
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import (
    Condition,
    Cursor,
    Hold,
    KnownEnvironment,
    KnownGpu,
    ProbeRecord,
    StoredCounter,
)

# The state's tables. Each row is a record's key and its JSON. "tallies" has the counters, "holds" the pauses
# and "cursors" the cursors.
RECORD_TABLES: dict[str, Any] = {
    "gpus": KnownGpu,
    "environments": KnownEnvironment,
    "conditions": Condition,
    "past_conditions": Condition,
    "probes": ProbeRecord,
    "tallies": StoredCounter,
    "holds": Hold,
    "bookmarks": Cursor,
    "baselines": Baseline,
}

# Entry N takes a file from version N to N + 1. A released entry never changes.
_MIGRATIONS = (
    (
        "CREATE TABLE gpus (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE environments (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE conditions (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE past_conditions (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE probes (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE tallies (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE holds (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE bookmarks (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL NOT NULL, gpu TEXT, cause TEXT, source TEXT,"
        " body TEXT NOT NULL)",
        "CREATE INDEX events_by_time ON events (time)",
    ),
    ("CREATE TABLE baselines (key TEXT PRIMARY KEY, body TEXT NOT NULL)",),
)
SCHEMA_VERSION = len(_MIGRATIONS)


def migrate(connection: sqlite3.Connection, name: str) -> None:
    if _version(connection, name) == SCHEMA_VERSION:
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Read again under the lock: another process may just have done it.
        for migration in _MIGRATIONS[_version(connection, name) :]:
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _version(connection: sqlite3.Connection, name: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise UsageError(f"{name} was written by a newer gpuwatchd; upgrade, or pass another --state-dir")
    return version
