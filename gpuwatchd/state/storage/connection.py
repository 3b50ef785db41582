"""Opening the database's file, and reading and writing its records."""

import contextlib
import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpuwatchd.machines.files import is_root_in_users_folder
from gpuwatchd.state.storage.folder import open_lock_file, open_state_file
from gpuwatchd.state.storage.schema import RECORD_TABLES, SCHEMA_VERSION, migrate

# By table, then by key.
Tables = dict[str, dict[str, Any]]
# A device and an inode.
FileIdentity = tuple[int, int]

_BUSY_SECONDS = 10
_RETRY_SECONDS = 0.005
# SQLite reports these as ordinary errors, but our own statements can only meet them in a damaged file.
_SIGNS_OF_DAMAGE = ("no such table", "no such column", "unsupported file format", "already exists")


class DamageError(Exception):
    """The database file is damaged or has gone missing."""


FAILURES = (sqlite3.Error, msgspec.DecodeError, DamageError, OSError, UnicodeDecodeError)


def is_damage(error: Exception) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return any(sign in str(error) for sign in _SIGNS_OF_DAMAGE)
    # SQLITE_CORRUPT and SQLITE_NOTADB have no subclass of their own.
    return type(error) is sqlite3.DatabaseError or not isinstance(error, sqlite3.Error | OSError)


def companion(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def identity(path: Path) -> FileIdentity | None:
    """The file's device and inode, which change when it is replaced. None if it is missing."""
    try:
        details = path.stat()
    except FileNotFoundError:
        return None
    return details.st_dev, details.st_ino


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def write_lock(path: Path, sleep: Callable[[float], None] = time.sleep) -> Iterator[None]:
    """Lock the file to open, write or replace it. SQLite's own locks cover neither opening nor replacing."""
    descriptor = open_lock_file(path.with_suffix(".lock"))
    try:
        deadline = time.monotonic() + _BUSY_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError("another gpuwatchd keeps it locked")
            sleep(_RETRY_SECONDS)
        yield
    finally:
        os.close(descriptor)


def connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        os.close(open_state_file(path))
    with contextlib.ExitStack() as unless_ready:
        connection = open_file(path, "mode=rw")
        unless_ready.callback(connection.close)
        refuse_newer(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        # The log would otherwise keep the size of its largest transaction.
        connection.execute(f"PRAGMA journal_size_limit = {4 << 20}")
        migrate(connection, str(path))
        unless_ready.pop_all()
    return connection


@contextlib.contextmanager
def peek(path: Path) -> Iterator[sqlite3.Connection]:
    """Read without locks and without creating a file, as a full or read-only disk demands."""
    how = "mode=ro&vfs=unix-none" if size_of(companion(path, "-wal")) else "mode=ro&immutable=1"
    with contextlib.closing(open_file(path, how)) as connection:
        yield connection


def refuse_newer(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
        # It raises before it writes.
        migrate(connection, str(path))


def decode_record(table: str, key: object, body: object) -> Any:
    record = msgspec.json.decode(body, type=RECORD_TABLES[table]) if isinstance(body, str) else None
    if record is None or record.key != key:
        raise DamageError(f"a row of the table {table} is garbled")
    return record


def read_tables(connection: sqlite3.Connection) -> Tables:
    return {table: read_table(connection, table) for table in RECORD_TABLES}


def read_table(connection: sqlite3.Connection, table: str) -> dict[str, Any]:
    rows = connection.execute(f"SELECT key, body FROM {table}").fetchall()
    return {key: decode_record(table, key, body) for key, body in rows}


def write_records(
    connection: sqlite3.Connection, table: str, changed: Mapping[str, Any], removed: Iterable[str] = ()
) -> None:
    connection.executemany(f"DELETE FROM {table} WHERE key = ?", ((key,) for key in removed))
    connection.executemany(
        f"INSERT OR REPLACE INTO {table} VALUES (?, ?)",
        ((key, msgspec.json.encode(record).decode()) for key, record in changed.items()),
    )


def check_pages(connection: sqlite3.Connection) -> None:
    # Drop SQLite's page cache, so that the check reads the disk.
    connection.execute("PRAGMA shrink_memory")
    (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchall()[0]
    if verdict != "ok":
        raise DamageError(verdict.rpartition("\n")[2])


def open_file(path: Path, how: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.absolute().as_uri()}?{how}",
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    connection.text_factory = bytes.decode
    try:
        if is_root_in_users_folder(path.parent):
            _refuse_link(connection, path)
        if "rw" not in how:
            # Keeps the log's index in memory, and reads what there is of a file that was cut short.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA writable_schema = ON")
        connection.execute("PRAGMA cache_size = -256")
    except BaseException:
        connection.close()
        raise
    return connection


def _refuse_link(connection: sqlite3.Connection, path: Path) -> None:
    """Refuse a symbolic link. SQLite is asked which file it opened, since an earlier check could be raced."""
    opened = connection.execute("PRAGMA database_list").fetchone()[2]
    if Path(opened) != path.parent.resolve() / path.name:
        raise OSError(errno.ELOOP, "root follows no link in another user's folder")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
