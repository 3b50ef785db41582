"""Reading the state and its history with no more than read access, and without keeping a writer waiting."""

import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Event
from gpuwatchd.model.state import State
from gpuwatchd.state.storage.backup import Backup
from gpuwatchd.state.storage.cache import RecordCache
from gpuwatchd.state.storage.connection import FAILURES, companion, is_damage, peek, refuse_newer, size_of
from gpuwatchd.state.storage.database import DATABASE_NAME, Store
from gpuwatchd.state.storage.database_file import DatabaseFile
from gpuwatchd.state.storage.folder import refuse_services_folder
from gpuwatchd.state.storage.history import EventFilter, select_events

_ATTEMPTS = 10

T = TypeVar("T")


def read_state(folder: Path) -> State:
    def read(path: Path) -> State:
        cache = RecordCache()
        DatabaseFile(path, cache, Backup(path)).read_without_writing()
        return cache.state

    return _undisturbed(_readable_database(folder), read)


def read_events(folder: Path, wanted: EventFilter) -> list[Event]:
    def read(path: Path) -> list[Event]:
        if not size_of(path):
            return []
        with peek(path) as connection:
            refuse_newer(connection, path)
            return select_events(connection, wanted)

    path = _readable_database(folder)
    try:
        return _undisturbed(path, read)
    except FAILURES as error:
        if not (is_damage(error) and os.access(folder, os.W_OK)):
            raise UsageError(f"cannot read {path}: {error}; try again as its owner") from None
    # Whoever may write rebuilds it.
    with contextlib.closing(Store(folder, HistorySettings())) as store:
        return store.events(wanted)


def _readable_database(folder: Path) -> Path:
    path = folder / DATABASE_NAME
    try:
        for file in (path, companion(path, "-wal")):
            # Not by opening it: closing a file drops the locks that SQLite has on it in this process.
            if size_of(file) and not os.access(file, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        refuse_services_folder(folder, error)
        raise UsageError(
            f"cannot read the database {path}: {error.strerror}; get read access, or check --state-dir"
        ) from None
    return path


def _undisturbed(path: Path, read: Callable[[Path], T]) -> T:
    """No lock is taken, so read again if a writer has moved pages meanwhile."""
    for _ in range(_ATTEMPTS - 1):
        before = _version(path)
        with contextlib.suppress(*FAILURES):
            result = read(path)
            if _version(path) == before:
                return result
    return read(path)


def _version(path: Path) -> object:
    """It changes with a checkpoint, and when the log starts again. What is appended to it does no harm."""
    found: list[object] = []
    with contextlib.suppress(OSError):
        details = path.stat()
        found += (details.st_ino, details.st_size, details.st_mtime_ns)
        with open(os.open(companion(path, "-wal"), os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            found.append(log.read(32))
    return found
