import contextlib
import sqlite3
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.records import Event
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.history import EventFilter


@pytest.fixture
def open_store(tmp_path):
    with contextlib.ExitStack() as stores:
        yield lambda **limits: stores.enter_context(
            contextlib.closing(Store(tmp_path, HistorySettings(**limits)))
        )


def count(store, cause="a"):
    with store.changing() as state:
        state.count("failures", cause=cause)


def counts(store):
    with store.reading() as state:
        return {tally.labels["cause"]: tally.value for tally in state.tallies.values()}


def test_two_processes_lose_none_of_each_others_changes(open_store):
    one, other = open_store(), open_store()
    for store in (one, other, one):
        count(store)
    assert counts(other) == {"a": 3}


def test_a_transaction_that_raises_changes_nothing(open_store):
    store = open_store()
    with contextlib.suppress(KeyError), store.changing() as state:
        state.count("failures", cause="b")
        state.new_events.append(Event(time=time.time(), kind="paused"))
        raise KeyError
    count(store)
    assert (counts(open_store()), store.events(EventFilter())) == ({"a": 1}, [])


def test_a_failed_write_is_kept_and_stored_later(open_store, tmp_path):
    store = open_store()
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as saboteur:
        saboteur.execute(
            "CREATE TRIGGER full BEFORE INSERT ON tallies BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
        )
        count(store)
        assert "disk is full" in store.error
        saboteur.execute("DROP TRIGGER full")
    count(store)
    assert (store.error, counts(open_store())) == (None, {"a": 2})


def test_history_is_bounded_and_job_logs_cannot_push_out_a_fault(open_store, tmp_path):
    store, now = open_store(max_size_mib=1, max_age=Duration(3600)), time.time()
    with store.changing() as state:
        state.new_events += [Event(time=now - age, kind="raised", cause=f"{age}s old") for age in (4000, 60)]
    for _ in range(30):
        with store.changing() as state:
            state.new_events += [Event(time=now, kind="failure", source="job", reason="x" * 2000)] * 50
    events = store.events(EventFilter(limit=10_000))
    assert [event.cause for event in events if event.source != "job"] == ["60s old"]
    assert 100 < len(events) < 512
    store.close()
    assert (tmp_path / "state.db").stat().st_size < 1.3 * (1 << 20)


def test_a_version_1_database_opens_whole(open_store, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(Path(__file__).with_name("state-version-1.sql").read_text())
    store = open_store()
    with store.reading() as state:
        assert {(each.cause, each.severity) for each in state.conditions.values()} >= {
            ("silent_corruption", "critical")
        }
        assert [hold.reason for hold in state.holds.values()] == ["fan"]
        assert {record.outcome for record in state.probes.values()} == {"pass", "wrong_result"}
        assert (len(state.gpus), len(state.environments)) == (2, 1)
    assert {event.kind for event in store.events(EventFilter())} == {"raised", "failure", "cleared", "paused"}


@pytest.mark.parametrize("left_behind", [False, True], ids=["no file", "an empty file"])
def test_reading_the_history_before_the_first_write_is_no_damage(tmp_path, left_behind):
    """As when the disk of a first start recovers between a failed write and the next."""
    # A folder in place of the lock file fails every write, even root's.
    (obstacle := tmp_path / "state.lock").mkdir()
    with mock.patch("gpuwatchd.state.storage.database.is_disk_trouble", return_value=True):
        store = Store(tmp_path, HistorySettings())
    assert store.error
    obstacle.rmdir()
    if left_behind:
        (tmp_path / "state.db").touch()
    assert store.events(EventFilter()) == []
    with store.changing() as state:
        assert not state.conditions
    assert (store.error, list(tmp_path.glob("*damaged*"))) == (None, [])


def test_a_change_made_while_reading_is_not_saved(open_store):
    store = open_store()
    with store.reading() as state:
        state.count("failures", cause="b")
        state.new_events.append(Event(time=time.time(), kind="paused"))
    count(store)
    assert (counts(store), counts(open_store()), store.events(EventFilter())) == ({"a": 1}, {"a": 1}, [])


def test_a_nested_transaction_joins_the_outer_one(open_store):
    store, other = open_store(), open_store()
    with store.changing() as outer:
        count(store, "inner")
        with contextlib.suppress(KeyError), store.changing() as inner:
            inner.tallies = {}
            raise KeyError
        outer.count("failures", cause="outer")
        assert counts(other) == {}
    with contextlib.suppress(KeyError), store.changing():
        count(store, "undone")
        raise KeyError
    assert (store.error, counts(store)) == (None, counts(other))
    assert counts(other) == {"inner": 1, "outer": 1}


def test_a_table_that_is_replaced_is_saved(open_store):
    store = open_store()
    count(store)
    with store.changing() as state:
        state.tallies = {}
    assert counts(open_store()) == {}


def test_a_thread_that_waits_to_write_keeps_no_other_from_reading(open_store):
    store, other, waiting = open_store(), open_store(), threading.Event()
    writer = threading.Thread(target=count, args=(store,))
    with other.changing(), mock.patch("time.sleep", side_effect=lambda _: waiting.set()):
        writer.start()
        waiting.wait()
        assert (counts(store), store.error) == ({}, None)
    writer.join()
    assert counts(other) == {"a": 1}
