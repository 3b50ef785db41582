import contextlib
import os
import time

import pytest

from gpuwatchd.cli.commands.events import event_row
from gpuwatchd.cli.main import main
from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.records import Event
from gpuwatchd.state.storage.connection import write_lock
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.history import EventFilter
from gpuwatchd.state.storage.read_only import read_events


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "state", HistorySettings())) as store:
        with store.changing() as state:
            state.new_events.append(Event(time=time.time(), kind="paused", gpu="0000:1a:00.0", reason="fan"))
        yield store


@pytest.mark.parametrize("is_open", [True, False], ids=["beside a daemon", "alone"])
def test_events_changes_no_file_and_waits_for_no_writer(store, tmp_path, capsys, is_open):
    if not is_open:
        store.close()
    folder = tmp_path / "state"
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    with write_lock(folder / "state.db"):
        assert main(["events", "--config", "/dev/null", "--state-dir", str(folder), "--gpu", "1a:00.0"]) == 0
    assert "fan" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before


def test_a_folder_that_was_never_used_has_no_events(tmp_path):
    assert (read_events(tmp_path / "state", EventFilter()), os.listdir(tmp_path)) == ([], [])


@pytest.mark.parametrize(
    "details",
    [{"environment": "two"}, {"finding": finding("wrong_torch_build", environment="two")}],
    ids=["its own", "its finding's"],
)
def test_an_events_row_names_its_environment(details):
    assert event_row(Event(time=0, kind="cleared", **details))[-1] == "environment two"
