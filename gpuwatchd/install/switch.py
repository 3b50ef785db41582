"""Putting the new files in place and restarting the service, or leaving both as they were."""

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from gpuwatchd.config.locations import SYSTEM_STATE
from gpuwatchd.install.changes import Changes
from gpuwatchd.install.database_copy import DatabaseCopy
from gpuwatchd.install.layout import SERVICE, USER
from gpuwatchd.install.system import attempt, journal_since, members_of, run, service_property, set_membership
from gpuwatchd.machines.folders import StateFolder
from gpuwatchd.model.errors import UsageError


def switch(changes: Changes, *, docker: bool, say: Callable[[str], None]) -> bool:
    """Return whether anything had to change."""
    state = service_property("ActiveState")
    was_running = state in ("active", "reloading")
    was_enabled = service_property("UnitFileState") == "enabled"
    had_docker = USER in (members_of("docker") or ())
    if not changes.new and was_running and docker == had_docker and not _runs_older_code():
        run("systemctl", "enable", SERVICE)
        return not was_enabled
    say(f"{'Restarting' if was_running else 'Starting'} {SERVICE}")
    database = None
    try:
        attempt("systemctl", "stop", SERVICE)
        database = DatabaseCopy(StateFolder(top=SYSTEM_STATE, purpose="read").path)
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
        # A service that was still starting, or waiting for its next try, must not end up stopped.
        result = _go_back(database, start=was_running or state == "activating")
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


def _go_back(database: DatabaseCopy | None, *, start: bool) -> str:
    restored = ""
    with contextlib.suppress(OSError):
        if database and database.restore_if_migrated():
            restored = ", with the database as it was before"
    if not start:
        return f"everything was put back{restored}"
    try:
        _start()
    except UsageError:
        return "neither does the previous one (see `journalctl -u gpuwatchd`)"
    return f"the previous one is running again{restored}"
