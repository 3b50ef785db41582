"""The ledger and its history in SQLite, shared by the daemon and the commands."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.ledger import Ledger
from gpuwatchd.model.records import Event
from gpuwatchd.store.connection import (
    FAILURES,
    DamageError,
    Tables,
    check_pages,
    connect,
    identity,
    is_damage,
    peek,
    read_table,
    read_tables,
    refuse_newer,
    size_of,
    write_records,
    write_turn,
)
from gpuwatchd.store.disk import is_disk_trouble, require_state_folder
from gpuwatchd.store.history import EventFilter, append_events, prune_events, select_events
from gpuwatchd.store.merging import merged, unsaved
from gpuwatchd.store.salvage import catch_up_with, finish_rebuilding, is_ahead, rebuild
from gpuwatchd.store.schema import RECORD_TABLES
from gpuwatchd.store.spare import Spare

DATABASE_NAME = "state.db"
_MAX_UNSAVED_EVENTS = 1000
_REBUILD_RETRY_SECONDS = 5
_LONGEST_REBUILD_WAIT_SECONDS = 86400


class Store:
    """Thread-safe. If a write fails, the ledger goes on in memory, `error` says why, and the next retries.

    A damaged file is set aside and rebuilt by whichever process notices. The others follow to the new one.
    """

    def __init__(self, folder: Path, history: HistorySettings) -> None:
        require_state_folder(folder)
        self.history = history
        self.error: str | None = None
        self._path = folder / DATABASE_NAME
        self._spare = Spare(self._path)
        self._lock = threading.RLock()
        self._ledger = Ledger()
        self._saved: Tables = {table: {} for table in RECORD_TABLES}
        self._connection: sqlite3.Connection | None = None
        # Of the file that `_saved` was read from.
        self._identity: tuple[int, int] | None = None
        self._data_version: int | None = None
        self._revision = 0
        self._examined: object = None
        # Which file is damaged, and how.
        self._damage: tuple[object, str] | None = None
        self._rebuilds = 0
        self._next_rebuild = 0.0
        self._in_transaction = self._closed = self._replaced = False
        try:
            if self._path.exists() and not os.access(self._path, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            with write_turn(self._path):
                self._mending(self._attach)
        except FAILURES as error:
            if isinstance(error, OSError) and error.errno and not is_disk_trouble(error):
                raise UsageError(
                    f"cannot open the database {self._path}: {error}; correct that, or move the file aside"
                ) from None
            self._note(error)
            self._read_without_writing()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Ledger]:
        with self._lock:
            if self._connection and not self._in_transaction:
                self._follow_others(self._connection)
            yield self._ledger

    @contextlib.contextmanager
    def changing(self) -> Iterator[Ledger]:
        """One transaction: all of its changes and events are stored, or none."""
        with self._lock, contextlib.ExitStack() as turn:
            turn.callback(self._end_transaction)
            self._in_transaction = True
            began = self._succeeds(lambda: turn.enter_context(write_turn(self._path)))
            began = began and self._succeeds(lambda: self._mending(self._begin))
            before = {table: dict(getattr(self._ledger, table)) for table in RECORD_TABLES}
            events = list(self._ledger.new_events)
            try:
                yield self._ledger
            except BaseException:
                self._ledger = Ledger(**before, new_events=events)
                raise
            if began and self._succeeds(lambda: self._mending(self._save)):
                self.error = None
            del self._ledger.new_events[:-_MAX_UNSAVED_EVENTS]

    @property
    def revision(self) -> int:
        """Changes when another process writes."""
        with self.reading():
            return self._revision

    def raise_if_unsaved(self) -> None:
        if self.error:
            raise UsageError(self.error)

    def examine(self) -> None:
        """Look for damage where no query has been, if the file has changed since the last look."""
        with self.reading(), contextlib.suppress(OSError):
            details, connection = self._path.stat(), self._connection
            state = (details.st_ino, details.st_size, details.st_mtime_ns)
            if connection and state != self._examined:
                self._examined = state
                if not self._succeeds(lambda: check_pages(connection)):
                    self._settle()

    def events(self, wanted: EventFilter) -> list[Event]:
        with self.reading():
            try:
                return self._select(wanted)
            except FAILURES as error:
                self._note(error)
                self._settle()
            try:
                return self._select(wanted)
            except FAILURES as error:
                raise UsageError(self.error or f"cannot read {self._path}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._detach()

    def _select(self, wanted: EventFilter) -> list[Event]:
        if self._connection:
            return select_events(self._connection, wanted)
        if self._identity is None and not size_of(self._path):
            # Nothing was ever written, so there is no history and no damage.
            return []
        with peek(self._path) as connection:
            return select_events(connection, wanted)

    def _settle(self) -> None:
        if not self._in_transaction:
            with self.changing():
                pass

    def _succeeds(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except (*FAILURES, UsageError) as error:
            self._note(error)
            return False
        return True

    def _note(self, error: Exception) -> None:
        if isinstance(error, UsageError):
            self.error = str(error)
        elif is_damage(error):
            self._damage = (self._identity if self._connection else identity(self._path), str(error))
            self.error = f"{self._path} is damaged: {error}; it will be set aside and rebuilt"
        else:
            reason = getattr(error, "strerror", None) or error
            self.error = f"cannot update {self._path}: {reason}; check its disk's space and its permissions"
            # A file that was opened on a read-only disk stays so, whatever becomes of the disk.
            if "readonly" in str(error):
                self._detach()

    def _mending(self, step: Callable[[], object]) -> None:
        """During a write turn: take `step`, and if the file is damaged, take it on a rebuilt one."""
        if self._damage is None:
            try:
                step()
                return
            except FAILURES as error:
                if not is_damage(error):
                    raise
                self._note(error)
        self._rebuild()
        self.error = None
        step()

    def _rebuild(self) -> None:
        assert self._damage is not None
        damaged, reason = self._damage
        self._roll_back()
        # Unless another process has been quicker.
        if identity(self._path) == damaged:
            if time.monotonic() < self._next_rebuild:
                raise DamageError(reason)
            self._next_rebuild = time.monotonic() + _REBUILD_RETRY_SECONDS
            rebuild(self._path, reason, self._spare.read() or (self._saved if self._identity else None))
            # A disk that keeps damaging files must not also be filled with them.
            self._next_rebuild = time.monotonic() + min(2**self._rebuilds, _LONGEST_REBUILD_WAIT_SECONDS)
            self._rebuilds += 1
        # Only now: closing a file that is still in place would write to it.
        self._detach()
        self._damage, self._replaced = None, True

    def _attach(self) -> sqlite3.Connection:
        """During a write turn: the connection to the file that is in place now."""
        if self._closed:
            raise sqlite3.ProgrammingError("it has been closed")
        finish_rebuilding(self._path)
        if self._connection and identity(self._path) == self._identity:
            return self._connection
        self._detach()
        spare = self._spare.read()
        if not size_of(self._path) and (spare or self._identity):
            raise DamageError("it is empty" if self._path.exists() else "it is missing")
        connection = connect(self._path)
        try:
            stored = read_tables(connection)
            if spare and catch_up_with(spare, stored, connection):
                stored = read_tables(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._data_version = connection, _data_version(connection)
        self._take_in(stored, identity(self._path))
        return connection

    def _detach(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _read_without_writing(self) -> None:
        stored: Tables = {table: {} for table in RECORD_TABLES}
        spare, source = self._spare.read(), None
        stored |= spare or {}
        with contextlib.suppress(*FAILURES), peek(self._path) as connection:
            refuse_newer(connection, self._path)
            for table in RECORD_TABLES:
                # An older file lacks some, and cannot be brought up to date now.
                with contextlib.suppress(*FAILURES):
                    stored[table], source = read_table(connection, table), identity(self._path)
        if spare and is_ahead(spare, stored):
            stored |= spare
        self._take_in(stored, source)

    def _follow_others(self, connection: sqlite3.Connection) -> None:
        with contextlib.suppress(OSError):
            if identity(self._path) != self._identity:
                self._detach()
                self._replaced = True
                self._settle()
                return
        if self._damage is None:
            self._succeeds(lambda: self._refresh(connection))

    def _refresh(self, connection: sqlite3.Connection) -> None:
        version = _data_version(connection)
        if version != self._data_version:
            self._take_in(read_tables(connection), self._identity)
            self._data_version = version

    def _take_in(self, stored: Tables, source: tuple[int, int] | None) -> None:
        """Take in what other processes wrote, keeping whatever of ours is still unsaved."""
        # A file that nobody has open any more may pass its inode on, so identities alone cannot tell.
        rebuilt, self._replaced = self._replaced or self._identity not in (None, source), False
        for table, records in stored.items():
            ours = getattr(self._ledger, table)
            setattr(self._ledger, table, merged(table, self._saved[table], ours, records, rebuilt=rebuilt))
        self._saved, self._identity = stored, source
        self._revision += 1

    def _begin(self) -> sqlite3.Connection:
        connection = self._attach()
        if not connection.in_transaction:
            connection.execute("BEGIN IMMEDIATE")
            self._refresh(connection)
        return connection

    def _save(self) -> None:
        connection, ledger = self._begin(), self._ledger
        if copy := self._spare.is_due(ledger):
            self._spare.announce(ledger)
        changes = connection.total_changes
        for table in RECORD_TABLES:
            write_records(connection, table, *unsaved(self._saved[table], getattr(ledger, table)))
        append_events(connection, ledger.new_events)
        if connection.total_changes != changes:
            prune_events(connection, self.history, time.time())
        connection.commit()
        ledger.new_events.clear()
        self._saved = {table: dict(getattr(ledger, table)) for table in RECORD_TABLES}
        if copy:
            self._spare.write(ledger)

    def _end_transaction(self) -> None:
        self._in_transaction = False
        self._roll_back()

    def _roll_back(self) -> None:
        if self._connection:
            with contextlib.suppress(sqlite3.Error):
                self._connection.rollback()


def _data_version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA data_version").fetchone()[0]
    return version
