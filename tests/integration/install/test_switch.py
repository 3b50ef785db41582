"""An upgrade that fails, with systemd's answers scripted, and the code that root may be left to run."""

import contextlib
import os
import sqlite3
import subprocess

import pytest

from gpuwatchd.install import switch, system
from gpuwatchd.install.changes import Changes, File
from gpuwatchd.install.installer import refuse_shared_code
from gpuwatchd.model.errors import UsageError


def query(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "state.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def fail_to_upgrade(folder, monkeypatch, state, last_deed):
    """Return the error, and whether the old version was started again."""
    for statement in ("PRAGMA journal_mode = WAL", "CREATE TABLE holds (name)", "PRAGMA user_version = 1"):
        query(folder, statement)
    unit, starts = folder / "unit", []

    def attempt(*argv):
        fails = argv[1] == "start" and unit.exists()
        if fails:
            query(folder, last_deed)
        elif argv[1] == "start":
            starts.append(argv)
        said = state if "--property=ActiveState" in argv else ""
        return subprocess.CompletedProcess(argv, int(fails), said, "")

    monkeypatch.setattr(system, "attempt", attempt)
    monkeypatch.setattr(system, "members_of", lambda group: None)
    monkeypatch.setattr(switch, "members_of", lambda group: None)
    monkeypatch.setattr(switch, "attempt", attempt)
    monkeypatch.setattr(switch, "SYSTEM_STATE", folder)
    with pytest.raises(UsageError, match="did not start") as refusal:
        switch.switch(Changes({unit: File(b"new")}), docker=False, say=print)
    return str(refusal.value), bool(starts)


@pytest.mark.parametrize(("state", "runs"), [("active", True), ("activating", True), ("inactive", False)])
def test_the_old_version_gets_its_database_and_its_state_back(tmp_path, monkeypatch, state, runs):
    error, started = fail_to_upgrade(tmp_path, monkeypatch, state, "PRAGMA user_version = 2")
    assert (query(tmp_path, "PRAGMA user_version"), started) == ([(1,)], runs)
    assert "with the database as it was" in error


def test_a_database_that_was_not_migrated_keeps_what_was_written_meanwhile(tmp_path, monkeypatch):
    fail_to_upgrade(tmp_path, monkeypatch, "active", "INSERT INTO holds VALUES ('job-7')")
    assert query(tmp_path, "SELECT name FROM holds") == [("job-7",)]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_code_that_a_group_can_change_is_not_left_for_root_to_run(tmp_path):
    lab, link = tmp_path / "lab", tmp_path / "python"
    lab.mkdir(mode=0o755)
    (lab / "python").touch(mode=0o755)
    link.symlink_to(lab / "python")
    os.chown(lab, 0, 65534)
    refuse_shared_code([str(link)])
    lab.chmod(0o775)
    with pytest.raises(UsageError, match=f"the group of {lab} can write"):
        refuse_shared_code([str(link)])
