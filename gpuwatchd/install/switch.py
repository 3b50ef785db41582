"""Putting the new files in place and restarting the service, or leaving both as they were."""

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from gpuwatchd.config.locations import SYSTEM_STATE
from gpuwatchd.install.changes import Changes
from gpuwatchd.install.layout import SERVICE, USER
from gpuwatchd.install.system import attempt, journal_since, members_of, run, service_property, set_membership
from gpuwatchd.model.errors import UsageError
from gpuwatchd.store.database import DATABASE_NAME
from gpuwatchd.store.folder import write_atomically

_DATABASE_FILES = tuple(SYSTEM_STATE / f"{DATABASE_NAME}{suffix}" for suffix in ("", "-wal", "-shm"))


def switch(changes: Changes, *, docker: bool, say: Callable[[str], None]) -> bool:
    """Return whether anything had to change."""
    was_running = service_property("ActiveState") in ("active", "reloading")
    was_enabled = service_property("UnitFileState") == "enabled"
    had_docker = USER in (members_of("docker") or ())
    if not changes.new and was_running and docker == had_docker and not _runs_older_code():
        run("systemctl", "enable", SERVICE)
        return not was_enabled
    say(f"{'Restarting' if was_running else 'Starting'} {SERVICE}")
    database: list[bytes | None] = []
    try:
        attempt("systemctl", "stop", SERVICE)
        database = _read_database()
        changes.apply()
        set_membership("docker", member=docker)
        run("systemctl", "daemon-reload")
        run("systemctl", "enable", SERVICE)
        _start()
    except BaseException as error:
        attempt("systemctl", "stop", SERVICE)
        if not was_enabled:
            attempt("systemctl", "disable", SERVICE)
        changes.undo()
        set_membership("docker", member=had_docker)
        attempt("systemctl", "daemon-reload")
        attempt("systemctl", "reset-failed", SERVICE)
        result = _start_old(database) if was_running else "everything was put back"
        if isinstance(error, UsageError | OSError):
            raise UsageError(f"the service did not start, and {result}; the reason: {error}") from None
        raise
    return True


def _runs_older_code() -> bool:
    """pip may have upgraded the admin's own virtual environment in place, which changes no file of ours."""
    try:
        return psutil.Process(int(service_property("MainPID"))).create_time() < os.stat(__file__).st_ctime
    except psutil.Error:
        return True


def _start() -> None:
    started = time.time()
    if attempt("systemctl", "start", SERVICE).returncode:
        raise UsageError(journal_since(SERVICE, started))


def _start_old(database: list[bytes | None]) -> str:
    with contextlib.suppress(UsageError):
        _start()
        return "the previous one is running again"
    if any(database):
        # The new version may have migrated the database before it failed.
        attempt("systemctl", "stop", SERVICE)
        for path, data in zip(_DATABASE_FILES, database, strict=True):
            if data is None:
                path.unlink(missing_ok=True)
            else:
                write_atomically(path, data, replace=True, mode=0o640)
        with contextlib.suppress(UsageError):
            _start()
            return "the previous one is running again, with the database as it was before"
    return "neither does the previous one (see `journalctl -u gpuwatchd`)"


def _read_database() -> list[bytes | None]:
    contents: list[bytes | None] = []
    for path in _DATABASE_FILES:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                contents.append(file.read())
        except FileNotFoundError:
            contents.append(None)
    return contents
