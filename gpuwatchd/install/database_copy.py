"""Backs up the database for a rollback, since the old version refuses one that the new has migrated."""

import os
from pathlib import Path

from gpuwatchd.machines.files import write_atomically
from gpuwatchd.state.storage.connection import FAILURES, companion, peek, write_lock
from gpuwatchd.state.storage.database import DATABASE_NAME


class DatabaseCopy:
    """An in-memory copy of the database's files from before an upgrade.

    They are read and restored under the write lock, because Slurm's hooks go on while the service is stopped.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / DATABASE_NAME
        self._version: int | None = None
        self._files: dict[Path, bytes | None] = {}
        if self._path.exists():
            with write_lock(self._path):
                self._version = self._schema_version()
                paths = (companion(self._path, suffix) for suffix in ("", "-wal", "-shm"))
                self._files = {path: _read(path) for path in paths}

    def restore_if_migrated(self) -> bool:
        if self._version is None:
            return False
        with write_lock(self._path):
            if self._schema_version() in (None, self._version):
                return False
            for path, data in self._files.items():
                if data is None:
                    path.unlink(missing_ok=True)
                else:
                    write_atomically(path, data, replace=True, mode=0o640)
        return True

    def _schema_version(self) -> int | None:
        try:
            with peek(self._path) as connection:
                return int(connection.execute("PRAGMA user_version").fetchone()[0])
        except FAILURES:
            return None


def _read(path: Path) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
