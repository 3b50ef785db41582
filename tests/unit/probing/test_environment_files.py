"""The child that reads an environment's files: its deadline, its interruption, and what it leaves behind."""

import contextlib
import os
import signal
import sys

import psutil
import pytest

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.settings import ProbeSettings
from gpuwatchd.model.environment import Environment
from gpuwatchd.probing.environment_files import EnvironmentFiles, FilesError
from gpuwatchd.probing.installation import installation_stamp
from gpuwatchd.probing.preemption import Preemptor
from gpuwatchd.probing.stuck_readers import StuckReaders
from gpuwatchd.probing.worker_run import run_worker
from gpuwatchd.process.child import Child
from gpuwatchd.worker.cases import site_case
from tests.support.doubles.file_server import FileServer
from tests.support.lab import command_line, eventually


def readers():
    return [each for each in psutil.Process().children() if "gpuwatchd-file-reader" in command_line(each)]


@pytest.fixture
def environment(scripted):
    return Environment(
        name="lab", kind="default", argv=(str(scripted.executable),), variables=scripted.variables
    )


@pytest.fixture
def server(lab, scripted, monkeypatch):
    made = FileServer(lab, scripted.prefix)
    for name in ("LD_PRELOAD", "TEST_SERVED", "TEST_OUTAGE"):
        monkeypatch.setenv(name, lab.variables[name])
    made.go_down()
    yield made
    made.come_back()
    eventually(lambda: not readers())


def test_one_reader_waits_however_often_the_files_are_asked_for(environment, server):
    for _ in range(5):
        with pytest.raises(FilesError, match="no answer within"):
            EnvironmentFiles(environment, Duration(0.2)).stamp()
    eventually(readers)
    assert len(readers()) == 1
    server.come_back()
    assert eventually(lambda: installation_stamp(environment)) != "missing"


def test_a_pause_ends_the_wait_and_is_no_failure(environment, server):
    run = run_worker(environment, "locate", ProbeSettings(), Preemptor("test", lambda: "paused"))
    assert (run.interruption, run.death, run.survivors) == ("paused", None, [])


def test_a_reader_that_is_killed_is_replaced(environment):
    with contextlib.closing(EnvironmentFiles(environment, Duration(60))) as files:
        before = files.stamp()
        [reader] = readers()
        reader.kill()
        assert files.stamp() == before


def test_a_reader_on_a_mount_that_never_answers_is_given_up_in_the_end():
    now = 0
    stuck, reader = StuckReaders(lambda: now), Child([sys.executable, "-c", "import time; time.sleep(600)"])
    stuck.add("question", reader, now)
    assert (stuck.waiting_since("question"), stuck.waiting_since("another")) == (0, None)
    now = 121
    eventually(lambda: stuck.waiting_since("question") is None)
    assert reader.returncode == -signal.SIGKILL


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_checks_a_script_before_each_run_since_it_may_not_have_answered_at_the_start(
    environment, tmp_path
):
    script = tmp_path / "train.py"
    script.touch()
    os.chown(script, 65534, 65534)
    case = site_case("train", script=str(script))
    run = run_worker(environment, "probe", ProbeSettings(), Preemptor("test", lambda: None), cases=[case])
    assert (run.last_case, run.software) == (case.key, None)
    assert f"refusing to run {script} as root" in run.death.message
