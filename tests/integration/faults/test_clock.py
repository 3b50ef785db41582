"""The wall clock being stepped."""

import subprocess
import time

import psutil
import pytest

from gpuwatchd.process.survivors import group_members
from tests.support.faults import await_passes, passes
from tests.support.lab import causes, eventually, finding

YEAR = 365 * 86400


def step(rig, daemon, seconds):
    rig.set_clock(seconds)
    daemon.until(lambda status: abs(status["time"] - time.time() - seconds) < 600)
    return daemon.after_readings()


def test_rounds_go_on_and_a_pause_keeps_its_length_after_a_step_back(rig):
    gpu, held = rig.add_nvidia(), rig.add_nvidia()
    rig.configure("probes", interval="500ms")
    rig.set_clock(0)
    daemon = rig.daemon()
    daemon.until_health("healthy")
    rig.run("pause", "--gpu", held.id, "--for", "1h")
    status = step(rig, daemon, -YEAR)
    assert 3000 < status["holds"][0]["until"] - status["time"] < 3600
    assert all(each["last_probed"] <= status["time"] for each in status["gpus"])
    await_passes(daemon, 3, gpu=gpu.id)


@pytest.mark.slow
def test_a_step_forward_ends_nothing_escalates_nothing_and_brings_no_round(rig):
    _, held, hung = (rig.add_nvidia() for _ in range(3))
    card = rig.add_amd()
    rig.configure("telemetry", timeout="2s")
    rig.set_clock(0)
    daemon = rig.daemon()
    daemon.until(lambda status: status["gpus"] and all(gpu["last_passed"] for gpu in status["gpus"]))
    rig.run("pause", "--gpu", held.id, "--for", "1h")
    card.start_job(rig.root.add_process(4242))
    hung.set(hang=True)
    rig.log_kernel(
        f"amdgpu {card.id}: AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Physical Layer"
    )
    before = daemon.until(lambda status: {"gpu_hang", "pcie_error"} <= causes(status))
    rounds, history = passes(daemon), rig.json("events")["events"]

    for seconds in (YEAR, 0):
        status = step(rig, daemon, seconds)
        assert (causes(status), status["health"]) == (causes(before), "degraded")
        assert 3000 < status["holds"][0]["until"] - status["time"] < 3600
        assert 0 < status["time"] - finding(status, "gpu_hang")["since"] < 600
        assert passes(daemon) == rounds
        # A new event is when the history is pruned.
        rig.run("pause", "--gpu", held.id, "--name", f"z{seconds}")
    assert rig.json("events")["events"][: len(history)] == history


def test_a_step_while_nothing_runs_is_followed_by_the_next_command(rig):
    rig.set_clock(0)
    rig.run("pause", "--gpu", "cpu", "--for", "1h")
    rig.set_clock(YEAR)
    assert len(rig.check("--no-probes")["holds"]) == 1


def test_a_process_that_will_not_die_is_still_known_after_a_step(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stuck:
        [survivor] = group_members(stuck.pid)
        created = psutil.Process.create_time
        monkeypatch.setattr(psutil.Process, "create_time", lambda process: created(process) + 3600)
        assert survivor.alive()
    assert not survivor.alive()


@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
def test_a_step_during_a_probe_is_no_timeout(rig, seconds):
    rig.add_nvidia()
    rig.set_clock(0)
    signal = rig.folder / "go on"
    waiting = rig.python.plant("case", "wait_for_file", path=str(signal))
    daemon = rig.daemon()
    eventually(waiting)
    step(rig, daemon, seconds)
    signal.touch()
    status = daemon.until_health("healthy")
    assert (daemon.total("failures_total"), passes(daemon)) == (0, 1)
    assert 0 <= status["time"] - status["gpus"][0]["last_passed"] < 600
