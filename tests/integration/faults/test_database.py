"""A damaged database."""

import contextlib
import os
import random
import sqlite3
import time
from pathlib import Path

import pytest

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Event, Hold
from gpuwatchd.state.conditions.evidence import OperatorCleared
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.history import EventFilter
from gpuwatchd.state.storage.salvage import DAMAGE_CAUSE
from gpuwatchd.state.transaction import open_transaction
from tests.support.faults import DOUBLE_BIT_ERROR, USERS_FAULT, kernel_failures
from tests.support.lab import causes, eventually, healths

PAGE = 4096
EVENTS = 600


def run_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def garbage(path):
    overwrite(path, 0, random.Random(1).randbytes(path.stat().st_size))


def truncated(path):
    os.truncate(path, path.stat().st_size // 2 + 100)


def emptied(path):
    os.truncate(path, 0)


def bad_page_of_conditions(path):
    [(page,)] = run_sql(path, "SELECT rootpage FROM sqlite_master WHERE name = 'conditions'")
    overwrite(path, (page - 1) * PAGE, b"\xff" * PAGE)


def bad_page_of_events(path):
    overwrite(path, path.read_bytes().index(b"event 300 ") // PAGE * PAGE, b"\xff" * PAGE)


def bad_row(path):
    run_sql(path, "UPDATE conditions SET body = substr(body, 1, 40)")


def bad_text(path):
    run_sql(path, "UPDATE holds SET body = CAST(x'ff00fe' AS TEXT)")


def bad_key(path):
    run_sql(path, "UPDATE conditions SET key = 'x' || key")


def bad_event(path):
    run_sql(path, "UPDATE events SET body = 7 WHERE id = 300")


def dropped_table(path):
    run_sql(path, "DROP TABLE tallies")


# Each with how many of the events must be saved.
DAMAGES = {
    garbage: 0,
    truncated: 100,
    emptied: 0,
    bad_page_of_conditions: EVENTS,
    bad_page_of_events: EVENTS - 30,
    bad_row: EVENTS,
    bad_text: EVENTS,
    bad_key: EVENTS,
    bad_event: EVENTS - 1,
    dropped_table: EVENTS,
}


@pytest.fixture
def database(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def open_store(tmp_path):
    with contextlib.ExitStack() as stores:
        yield lambda: stores.enter_context(contextlib.closing(Store(tmp_path, HistorySettings())))


def filled(store):
    with open_transaction(store, "boot") as transaction:
        step = Step(transaction.state, transaction.now, transaction.boot_id)
        step.raise_condition(finding("silent_corruption", gpu="0000:1a:00.0"), "probe")
        transaction.state.holds["fan|"] = Hold(name="fan", by="root", since=transaction.now)
        transaction.state.count("probe_runs", 5, gpu="a")
        transaction.state.new_events += [
            Event(time=transaction.now, kind="failure", source="job", reason=f"event {n} " + "x" * 200)
            for n in range(EVENTS)
        ]
    return store


def count(store):
    with store.changing() as state:
        state.count("probe_runs", gpu="a")


def contents(store):
    with store.reading() as state:
        conditions = {each.cause: each.severity for each in state.conditions.values()}
        runs = state.tallies.get("probe_runs|a")
        return conditions, list(state.holds), runs and runs.value


def kept(runs):
    return {"silent_corruption": "critical", DAMAGE_CAUSE: "notice"}, ["fan|"], runs


def set_aside(database):
    return [path for path in database.parent.glob("state.db.damaged-*") if path.suffix[1:].isdigit()]


@pytest.mark.parametrize("damage", DAMAGES)
def test_it_is_set_aside_as_it_is_and_what_matters_is_kept(open_store, database, damage):
    filled(open_store()).close()
    damage(database)
    damaged = database.read_bytes()
    store = open_store()
    events = store.events(EventFilter(source="job", limit=10_000))
    assert (contents(store), store.error) == (kept(5), None)
    assert DAMAGES[damage] <= len({event.reason for event in events}) == len(events)
    assert [path.read_bytes() for path in set_aside(database)] == [damaged]
    assert run_sql(database, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("damage", [each for each in DAMAGES if each is not bad_event])
@pytest.mark.parametrize("spare", [True, False])
def test_processes_that_have_it_open_go_on_in_the_new_one(open_store, database, damage, spare):
    filled(open_store()).close()
    one, other, idle = open_store(), open_store(), open_store()
    if not spare:
        database.with_suffix(".spare").unlink()
    damage(database)
    one.examine()
    for store in (one, other, one):
        count(store)
    idle.close()
    count(other)
    assert [(contents(store), store.error) for store in (one, other, open_store())] == [(kept(9), None)] * 3
    assert len(set_aside(database)) == 1


def test_a_deleted_one_comes_back(open_store, database):
    store = filled(open_store())
    count(store)
    database.unlink()
    count(store)
    assert contents(open_store()) == kept(7)


def test_what_cannot_be_saved_is_not_forgotten_silently(open_store, database):
    filled(open_store()).close()
    garbage(database)
    garbage(database.with_suffix(".spare"))
    assert contents(open_store()) == ({DAMAGE_CAUSE: "warning"}, [], None)


def test_a_cleared_condition_does_not_come_back_from_the_spare(open_store, database):
    store = filled(open_store())
    with open_transaction(store, "boot") as transaction:
        transaction.apply(OperatorCleared(gpus=(), causes=(), by="root", reason="replaced"))
    store.close()
    garbage(database)
    assert contents(open_store())[0] == {DAMAGE_CAUSE: "notice"}


def test_transactions_that_a_power_cut_took_come_back_from_the_spare(open_store, database):
    open_store().close()
    before = database.read_bytes()
    filled(open_store()).close()
    database.write_bytes(before)
    assert contents(open_store()) == ({"silent_corruption": "critical"}, ["fan|"], 5)


@pytest.mark.parametrize("renames", range(4))
def test_a_rebuild_that_was_cut_short_is_finished(open_store, database, monkeypatch, renames):
    filled(open_store()).close()
    bad_row(database)
    rename, allowed = Path.rename, iter(range(renames))

    def dying(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "rename", dying)
        with pytest.raises(KeyboardInterrupt):
            open_store()
    store = open_store()
    assert (contents(store), len(set_aside(database))) == (kept(5), 1)
    assert len(store.events(EventFilter(source="job", limit=10_000))) == EVENTS


@pytest.mark.parametrize("damage", [truncated, bad_page_of_conditions, lambda _: None])
def test_a_newer_one_is_refused_untouched(open_store, database, damage):
    filled(open_store()).close()
    run_sql(database, "PRAGMA user_version = 99")
    damage(database)
    before = database.read_bytes()
    with pytest.raises(UsageError, match="newer gpuwatchd"):
        open_store()
    assert (database.read_bytes(), set_aside(database)) == (before, [])


def test_seeded_damage_anywhere_never_stops_the_store(tmp_path):
    chance = random.Random(8)
    for trial in range(40):
        folder = tmp_path / str(trial)
        filled(Store(folder, HistorySettings())).close()
        for _ in range(chance.randint(1, 4)):
            # The schema and the records are in the first pages. The format's version is at 60.
            overwrite(
                folder / "state.db",
                chance.randrange(64, 24 * PAGE),
                chance.randbytes(chance.choice((8, 900))),
            )
        with contextlib.closing(Store(folder, HistorySettings())) as store:
            store.examine()
            count(store)
            conditions, holds, runs = contents(store)
            assert (conditions["silent_corruption"], holds, runs, store.error) == (
                "critical",
                ["fan|"],
                6,
                None,
            )


def test_a_disk_that_keeps_damaging_it_is_not_filled_with_copies(open_store, database, monkeypatch):
    store = filled(open_store())
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    for _ in range(5):
        bad_text(database)
        count(store)
    assert (len(set_aside(database)), "is damaged" in store.error) == (1, True)
    monkeypatch.setattr(time, "monotonic", lambda: 2000.0)
    count(store)
    assert (contents(open_store()), store.error) == (kept(11), None)


@pytest.mark.parametrize("when", ["mid-run", "at the start"])
def test_the_daemon_keeps_a_fault_a_pause_and_its_counts(rig, when):
    good, bad = rig.add_nvidia(), rig.add_nvidia()
    daemon = rig.daemon()
    daemon.until_health("healthy")
    rig.log_xid(bad, DOUBLE_BIT_ERROR)
    daemon.until_health("failed")
    rig.run("pause", "--gpu", bad.id)
    rig.log_xid(good, USERS_FAULT, times=5)
    eventually(lambda: kernel_failures(daemon) == 6)
    if when == "at the start":
        daemon.stop(9)
    for path in (rig.state / "state.db-wal", rig.database):
        garbage(path)
    if when == "at the start":
        daemon = rig.daemon()

    daemon.until(lambda status: DAMAGE_CAUSE in causes(status, "notice"))
    status = daemon.until(lambda status: healths(status) == {good.id: "healthy", bad.id: "failed"})
    assert (len(status["holds"]), daemon.total("condition", cause=DAMAGE_CAUSE)) == (1, 1)
    assert "database was damaged" in " ".join(rig.run("status").stdout.split())
    rig.log_xid(good, USERS_FAULT)
    eventually(lambda: kernel_failures(daemon) >= 7)
    assert rig.run("resume", "--gpu", bad.id).returncode == 0
    assert rig.run("clear", "--cause", DAMAGE_CAUSE).returncode == 0
    daemon.until(lambda status: not status["holds"] and DAMAGE_CAUSE not in causes(status, "notice"))
    assert (kernel_failures(daemon), daemon.total("store_success")) == (7, 1)
    rig.stop_and_find_nothing_left(daemon)
    assert (rig.database_is_sound(), len(set_aside(rig.database))) == (True, 1)
