"""The database's file: staying connected to the one that is in place, and having a damaged one rebuilt."""

import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.backup import Backup
from gpuwatchd.state.storage.cache import RecordCache
from gpuwatchd.state.storage.connection import (
    FAILURES,
    DamageError,
    FileIdentity,
    Tables,
    connect,
    identity,
    is_damage,
    peek,
    read_table,
    read_tables,
    refuse_newer,
    size_of,
)
from gpuwatchd.state.storage.salvage import catch_up_with, finish_rebuilding, is_ahead, rebuild
from gpuwatchd.state.storage.schema import RECORD_TABLES

_REBUILD_RETRY_SECONDS = 5
_LONGEST_REBUILD_WAIT_SECONDS = 86400


class DatabaseFile:
    """One process's connection to the database. Whatever it reads goes into the cache.

    A damaged file is set aside and rebuilt by whichever process notices. The others follow to the new one.
    """

    def __init__(self, path: Path, cache: RecordCache, backup: Backup) -> None:
        self.path = path
        self.connection: sqlite3.Connection | None = None
        # What last went wrong, for an operator.
        self.error: str | None = None
        self._cache = cache
        self._backup = backup
        self._data_version: int | None = None
        # Which file is damaged, and how.
        self._damage: tuple[FileIdentity | None, str] | None = None
        self._rebuilds = 0
        self._next_rebuild = 0.0
        self._closed = False

    def succeeds(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except (*FAILURES, UsageError) as error:
            self.note(error)
            return False
        return True

    def note(self, error: Exception) -> None:
        if isinstance(error, UsageError):
            self.error = str(error)
        elif is_damage(error):
            self._damage = (self._cache.source if self.connection else identity(self.path), str(error))
            self.error = f"{self.path} is damaged: {error}; it will be set aside and rebuilt"
        else:
            reason = getattr(error, "strerror", None) or error
            self.error = f"cannot update {self.path}: {reason}; check its disk's space and its permissions"
            # A file that was opened on a read-only disk stays so, whatever becomes of the disk.
            if "readonly" in str(error):
                self._detach()

    def rebuilding_if_damaged(self, step: Callable[[], object]) -> None:
        """Under the write lock: run `step`. If the file is damaged, rebuild it and run `step` on that."""
        if self._damage is None:
            try:
                step()
                return
            except FAILURES as error:
                if not is_damage(error):
                    raise
                self.note(error)
        self._rebuild()
        self.error = None
        step()

    def attach(self) -> sqlite3.Connection:
        """Under the write lock: the connection to the file that is in place now."""
        if self._closed:
            raise sqlite3.ProgrammingError("it has been closed")
        finish_rebuilding(self.path)
        if self.connection and identity(self.path) == self._cache.source:
            return self.connection
        self._detach()
        backup = self._backup.read()
        if not size_of(self.path) and (backup or self._cache.source):
            raise DamageError("it is empty" if self.path.exists() else "it is missing")
        connection = connect(self.path)
        try:
            stored = read_tables(connection)
            if backup and catch_up_with(backup, stored, connection):
                stored = read_tables(connection)
        except BaseException:
            connection.close()
            raise
        self.connection, self._data_version = connection, _data_version(connection)
        self._cache.merge(stored, identity(self.path))
        return connection

    def begin(self) -> sqlite3.Connection:
        """Under the write lock: start a transaction, unless one is open, with the cache up to date."""
        connection = self.attach()
        if not connection.in_transaction:
            connection.execute("BEGIN IMMEDIATE")
            self._refresh(connection)
        return connection

    def follow_others(self) -> bool:
        """Read what other processes wrote. Return False if they replaced the file, which needs `attach`."""
        if connection := self.connection:
            with contextlib.suppress(OSError):
                if identity(self.path) != self._cache.source:
                    self._detach()
                    self._cache.source_was_replaced = True
                    return False
            if self._damage is None:
                self.succeeds(lambda: self._refresh(connection))
        return True

    def read_without_writing(self) -> None:
        stored: Tables = {table: {} for table in RECORD_TABLES}
        backup, source = self._backup.read(), None
        stored |= backup or {}
        with contextlib.suppress(*FAILURES), peek(self.path) as connection:
            refuse_newer(connection, self.path)
            for table in RECORD_TABLES:
                # An older file lacks some, and cannot be brought up to date now.
                with contextlib.suppress(*FAILURES):
                    stored[table], source = read_table(connection, table), identity(self.path)
        if backup and is_ahead(backup, stored):
            stored |= backup
        self._cache.merge(stored, source)

    def roll_back(self) -> None:
        if self.connection:
            with contextlib.suppress(sqlite3.Error):
                self.connection.rollback()

    def close(self) -> None:
        self._closed = True
        self._detach()

    def _rebuild(self) -> None:
        assert self._damage is not None
        damaged, reason = self._damage
        self.roll_back()
        # If the identity differs, another process has already rebuilt the file.
        if identity(self.path) == damaged:
            if time.monotonic() < self._next_rebuild:
                raise DamageError(reason)
            self._next_rebuild = time.monotonic() + _REBUILD_RETRY_SECONDS
            rebuild(
                self.path, reason, self._backup.read() or (self._cache.saved if self._cache.source else None)
            )
            # A disk that keeps damaging files must not also be filled with them.
            wait = backoff_seconds(1, doublings=self._rebuilds, longest=_LONGEST_REBUILD_WAIT_SECONDS)
            self._next_rebuild = time.monotonic() + wait
            self._rebuilds += 1
        # Only now: closing a file that is still in place would write to it.
        self._detach()
        self._damage, self._cache.source_was_replaced = None, True

    def _detach(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def _refresh(self, connection: sqlite3.Connection) -> None:
        version = _data_version(connection)
        if version != self._data_version:
            self._cache.merge(read_tables(connection), self._cache.source)
            self._data_version = version


def _data_version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA data_version").fetchone()[0]
    return version
