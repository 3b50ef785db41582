"""Rebuilding a damaged database from whatever can still be read, and setting the old file aside."""

import contextlib
import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.records import Event
from gpuwatchd.model.state import State
from gpuwatchd.state.conditions.evidence import DatabaseRebuilt
from gpuwatchd.state.conditions.machine import advance
from gpuwatchd.state.storage.backup import generation
from gpuwatchd.state.storage.cache import follows_a_log
from gpuwatchd.state.storage.connection import (
    FAILURES,
    Tables,
    companion,
    decode_record,
    open_file,
    peek,
    refuse_newer,
    write_records,
)
from gpuwatchd.state.storage.folder import open_state_file
from gpuwatchd.state.storage.history import append_events
from gpuwatchd.state.storage.schema import RECORD_TABLES, migrate

logger = logging.getLogger(__name__)

DAMAGE_CAUSE = "state_damaged"
_NOTICE_SECONDS = 7 * 86400
_LONGEST_STRIDE = 1 << 32
_REBUILT = "-rebuilt"


def rebuild(path: Path, reason: str, fallback: Tables | None) -> None:
    """Replace a damaged file, under the write lock. `fallback` supplies records that cannot be read."""
    draft = companion(path, "-draft")
    draft.unlink(missing_ok=True)
    try:
        os.close(open_state_file(draft))
        with contextlib.closing(open_file(draft, "mode=rw")) as new:
            new.execute("PRAGMA journal_mode = MEMORY")
            migrate(new, str(draft))
            new.execute("BEGIN")
            _fill(new, path, reason, fallback)
            new.commit()
        draft.replace(companion(path, _REBUILT))
    finally:
        draft.unlink(missing_ok=True)
    finish_rebuilding(path)


def finish_rebuilding(path: Path) -> None:
    """Swap the files, which a process that was killed may have left half done."""
    rebuilt = companion(path, _REBUILT)
    if not rebuilt.exists():
        return
    aside = _free_name(path)
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            companion(path, suffix).rename(companion(aside, suffix))
    rebuilt.rename(path)
    logger.warning("%s was damaged and has been rebuilt; what was there is now %s", path, aside.name)


def catch_up_with(backup: Tables, stored: Tables, connection: sqlite3.Connection) -> bool:
    """Restore the backup's records if it is newer than the database. Return whether it was.

    A power cut or a damaged write-ahead log loses the last transactions but leaves a valid file.
    """
    if not is_ahead(backup, stored):
        return False
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for table, records in backup.items():
            write_records(connection, table, records, stored[table].keys() - records.keys())
    logger.warning("the database had lost its last changes; they were restored from the backup")
    return True


def is_ahead(backup: Tables, stored: Tables) -> bool:
    return generation(backup["bookmarks"]) > generation(stored["bookmarks"])


class _DamagedFile:
    """Reads the rows of a damaged database that are still readable."""

    def __init__(self, connection: sqlite3.Connection | None) -> None:
        self._connection = connection
        # The tables in which some rows could not be read.
        self.incomplete: set[str] = set()

    def records(self, table: str) -> dict[str, Any]:
        records = {}
        for key, body in self._rows(table, "key, body"):
            try:
                records[key] = decode_record(table, key, body)
            except FAILURES:
                self.incomplete.add(table)
        return records

    def events(self) -> Iterator[Event]:
        for (body,) in self._rows("events", "body"):
            try:
                yield msgspec.json.decode(body, type=Event)
            except (*FAILURES, TypeError):
                self.incomplete.add("events")

    def _rows(self, table: str, columns: str) -> Iterator[list[Any]]:
        query = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid"
        last, stride = 0, 1
        while self._connection and stride < _LONGEST_STRIDE:
            try:
                for rowid, *values in self._connection.execute(query, (last,)):
                    if rowid > last:
                        last, stride = rowid, 1
                        yield values
                return
            except FAILURES:
                # Seek past the bad page by rowid, since a scan cannot get beyond it.
                self.incomplete.add(table)
                last, stride = min(last + stride, 1 << 62), stride + 1 + stride // 8
        self.incomplete.add(table)


def _fill(new: sqlite3.Connection, path: Path, reason: str, fallback: Tables | None) -> None:
    with contextlib.ExitStack() as opened:
        old = None
        with contextlib.suppress(*FAILURES):
            old = opened.enter_context(peek(path))
            refuse_newer(old, path)
        wreck = _DamagedFile(old)
        tables = {table: wreck.records(table) for table in RECORD_TABLES}
        append_events(new, wreck.events())
    if fallback:
        _fill_gaps(tables, wreck.incomplete, fallback)
    state = State(**tables)  # type: ignore[arg-type]
    forgotten = fallback is None and not wreck.incomplete.isdisjoint(("conditions", "holds", "gpus"))
    state = _report(state, path, reason, wreck.incomplete, forgotten=forgotten)
    for table in RECORD_TABLES:
        write_records(new, table, getattr(state, table))
    append_events(new, state.new_events)


def _fill_gaps(tables: Tables, incomplete: set[str], fallback: Tables) -> None:
    if is_ahead(fallback, tables) and "bookmarks" not in incomplete:
        tables.update({table: dict(records) for table, records in fallback.items()})
    if "bookmarks" in incomplete:
        # The logs are read again from where the fallback left them, so their counts go back there too.
        tables["bookmarks"] = {}
        tables["tallies"] = {key: each for key, each in tables["tallies"].items() if not follows_a_log(each)}
        incomplete = incomplete | {"tallies"}
    for table in incomplete.intersection(fallback):
        tables[table] = fallback[table] | tables[table]


def _report(state: State, path: Path, reason: str, incomplete: set[str], *, forgotten: bool) -> State:
    evidence = [f"{path}: {reason}"]
    if incomplete:
        evidence.append(f"tables that could not be read in full: {', '.join(sorted(incomplete))}")
    outcome = "faults and pauses may have been forgotten" if forgotten else "conditions and pauses were kept"
    first = "Run `gpuwatchd check --level full`, and pause again what was paused. " if forgotten else ""
    found = finding(
        DAMAGE_CAUSE,
        subject="lost state" if forgotten else "database",
        severity="warning" if forgotten else "notice",
        summary=f"gpuwatchd's database was damaged and has been rebuilt; {outcome}",
        evidence=evidence,
        advice=f"{first}Look for disk errors in `journalctl -k`. What was there is kept as "
        f"{path}.damaged-*, for you to delete. To end this: gpuwatchd clear --cause {DAMAGE_CAUSE}",
    )
    return advance(state, DatabaseRebuilt(found, None if forgotten else _NOTICE_SECONDS), time.time(), None)


def _free_name(path: Path) -> Path:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    names = (companion(path, f".damaged-{stamp}.{number}") for number in itertools.count(1))
    return next(name for name in names if not (name.exists() or companion(name, "-wal").exists()))
