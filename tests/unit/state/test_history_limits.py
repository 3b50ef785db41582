import contextlib
import sqlite3
import time

import pytest

from gpuwatchd.cli.main import main
from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.model.records import Event
from gpuwatchd.state.storage.history import EventFilter
from gpuwatchd.state.storage.opening import apply_history_limits, open_store
from gpuwatchd.state.storage.read_only import read_events

DAYS = 730


@pytest.fixture
def configured(tmp_path):
    def configured(history):
        (tmp_path / "config.toml").write_text(f'state_dir = "state"\n[history]\n{history}')
        return load_configuration(Overrides(config=str(tmp_path / "config.toml")))

    return configured


def add_daily_events(store, days=DAYS):
    with store.changing() as state:
        state.new_events += [Event(time=time.time() - day * 86400, kind="raised") for day in range(days)]


def kept(tmp_path):
    return sum(e.kind == "raised" for e in read_events(tmp_path / "state", EventFilter(limit=10_000)))


def pause(tmp_path):
    assert main(["pause", "--config", str(tmp_path / "config.toml")]) == 0


@pytest.mark.parametrize("is_released", [False, True], ids=["stored limits", "none stored"])
def test_only_a_configuration_that_names_a_limit_changes_it(configured, tmp_path, is_released):
    with contextlib.closing(open_store(configured('max_age = "1000d"'))) as store:
        add_daily_events(store)
    if is_released:
        with contextlib.closing(sqlite3.connect(tmp_path / "state/state.db")) as connection, connection:
            connection.execute("DELETE FROM bookmarks")
    for history in ("", "max_size_mib = 8"):
        configured(history)
        pause(tmp_path)
        assert kept(tmp_path) == DAYS
    configured('max_age = "180d"')
    pause(tmp_path)
    assert 180 <= kept(tmp_path) < 190


def test_a_new_store_has_the_default_limits(configured, tmp_path):
    with contextlib.closing(open_store(configured(""))) as store:
        add_daily_events(store)
    assert 180 <= kept(tmp_path) < 190


def test_a_reload_changes_the_limits_for_every_process(configured, tmp_path):
    with (
        contextlib.closing(open_store(configured(""))) as daemon,
        contextlib.closing(open_store(configured(""))) as command,
    ):
        apply_history_limits(daemon, configured('max_age = "1000d"'))
        add_daily_events(daemon, 1)
        add_daily_events(command)
    assert kept(tmp_path) == DAYS + 1
