"""Transactions on the state and its history, which the daemon and the commands share through SQLite."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Event, Hold
from gpuwatchd.model.state import State
from gpuwatchd.state.storage.backup import Backup
from gpuwatchd.state.storage.cache import RecordCache
from gpuwatchd.state.storage.connection import FAILURES, check_pages, peek, size_of, write_lock, write_records
from gpuwatchd.state.storage.database_file import DatabaseFile
from gpuwatchd.state.storage.disk import is_disk_trouble, require_state_folder
from gpuwatchd.state.storage.history import EventFilter, append_events, prune_events, select_events
from gpuwatchd.state.storage.history_limits import named_limits, settle_limits
from gpuwatchd.state.storage.schema import RECORD_TABLES

DATABASE_NAME = "state.db"
_MAX_UNSAVED_EVENTS = 1000


class Store:
    """Thread-safe access to the stored records and the history.

    If a write fails, the records go on in memory, `error` says why, and the next write retries.
    """

    def __init__(self, folder: Path, history: HistorySettings, named: Collection[str] = ()) -> None:
        """`history` and `named` are as for `change_history_limits`."""
        require_state_folder(folder)
        self._new_limits = named_limits(history, named)
        # The pauses as of the last read or transaction, for callers that must wait for nothing.
        self.last_known_pauses: tuple[Hold, ...] = ()
        self._path = path = folder / DATABASE_NAME
        self._cache, self._backup = RecordCache(), Backup(path)
        self._file = DatabaseFile(path, self._cache, self._backup)
        self._lock = threading.RLock()
        self._examined: object = None
        self._in_transaction = False
        try:
            if path.exists() and not os.access(path, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            with write_lock(path):
                self._file.rebuilding_if_damaged(self._file.attach)
        except FAILURES as error:
            if isinstance(error, OSError) and error.errno and not is_disk_trouble(error):
                raise UsageError(
                    f"cannot open the database {path}: {error}; correct that, or move the file aside"
                ) from None
            self._file.note(error)
            self._file.read_without_writing()
        self._note_pauses()

    @property
    def error(self) -> str | None:
        return self._file.error

    @contextlib.contextmanager
    def reading(self) -> Iterator[State]:
        """A copy of the state, so that a change to it goes nowhere. No thread changes the state meanwhile."""
        with self._up_to_date():
            yield self._cache.copy()

    @contextlib.contextmanager
    def changing(self) -> Iterator[State]:
        """One transaction: all of its changes and events are stored, or none. A nested one joins it."""
        with self._lock, contextlib.nullcontext() if self._in_transaction else self._transaction():
            before = self._cache.copy()
            try:
                yield self._cache.state
            except BaseException:
                self._cache.restore(before)
                raise

    @property
    def revision(self) -> int:
        """Changes when another process writes."""
        with self._up_to_date():
            return self._cache.revision

    def pauses(self) -> tuple[Hold, ...]:
        """The pauses, with any that another process has just stored."""
        with self._up_to_date():
            return self.last_known_pauses

    def change_history_limits(self, history: HistorySettings, named: Collection[str] = ()) -> None:
        """With the next transaction, store the limits that are `named` or are not their defaults."""
        with self._lock:
            self._new_limits |= named_limits(history, named)

    def raise_if_unsaved(self) -> None:
        if self.error:
            raise UsageError(self.error)

    def examine(self) -> None:
        """Check the whole file for damage that no query has hit, if it has changed since the last check."""
        with self._up_to_date(), contextlib.suppress(OSError):
            details, connection = self._path.stat(), self._file.connection
            seen = (details.st_ino, details.st_size, details.st_mtime_ns)
            if connection and seen != self._examined:
                self._examined = seen
                if not self._file.succeeds(lambda: check_pages(connection)):
                    self._recover()

    def events(self, wanted: EventFilter) -> list[Event]:
        with self._up_to_date():
            try:
                return self._select(wanted)
            except FAILURES as error:
                self._file.note(error)
                self._recover()
            try:
                return self._select(wanted)
            except FAILURES as error:
                raise UsageError(self.error or f"cannot read {self._path}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._file.close()

    @contextlib.contextmanager
    def _up_to_date(self) -> Iterator[None]:
        with self._lock:
            if not self._in_transaction:
                if not self._file.follow_others():
                    self._recover()
                self._note_pauses()
            yield

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        file = self._file
        with contextlib.ExitStack() as held:
            began = file.succeeds(lambda: held.enter_context(write_lock(self._path, self._sleep_unlocked)))
            held.callback(self._end_transaction)
            self._in_transaction = True
            began = began and file.succeeds(lambda: file.rebuilding_if_damaged(file.begin))
            self._note_pauses()
            yield
            if began and file.succeeds(lambda: file.rebuilding_if_damaged(self._save)):
                file.error = None
            del self._cache.state.new_events[:-_MAX_UNSAVED_EVENTS]

    def _sleep_unlocked(self, seconds: float) -> None:
        """Let other threads read while this one waits for another process to finish writing."""
        self._lock.release()
        try:
            time.sleep(seconds)
        finally:
            self._lock.acquire()

    def _note_pauses(self) -> None:
        self.last_known_pauses = tuple(self._cache.state.holds.values())

    def _select(self, wanted: EventFilter) -> list[Event]:
        if self._file.connection:
            return select_events(self._file.connection, wanted)
        if self._cache.source is None and not size_of(self._path):
            # Nothing was ever written, so there is no history and no damage.
            return []
        with peek(self._path) as connection:
            return select_events(connection, wanted)

    def _recover(self) -> None:
        """An empty transaction reconnects, and rebuilds the file if it must."""
        if not self._in_transaction:
            with self.changing():
                pass

    def _save(self) -> None:
        connection, state = self._file.begin(), self._cache.state
        now = time.time()
        limits = settle_limits(state, connection, self._new_limits, now)
        if copy := self._backup.is_due(state):
            self._backup.advance_generation(state)
        changes = connection.total_changes
        for table in RECORD_TABLES:
            write_records(connection, table, *self._cache.unsaved(table))
        append_events(connection, state.new_events)
        if connection.total_changes != changes:
            prune_events(connection, limits, now)
        connection.commit()
        self._cache.mark_saved()
        self._new_limits = {}
        if copy:
            self._backup.write(state)

    def _end_transaction(self) -> None:
        self._in_transaction = False
        self._file.roll_back()
        self._note_pauses()
