"""A worker that outlives SIGKILL. No test can make one, so the signals are what is left out."""

import os
import signal
import subprocess

import pytest

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.engine.one_off import check_once, observed_engine
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.process.survivors import group_members
from gpuwatchd.state.storage.locks import driver_lock
from tests.support.lab import causes, eventually


@pytest.mark.slow
def test_no_worker_is_stacked_on_one_that_will_not_die(lab, monkeypatch):
    gpu = lab.add_amd()
    lab.configure("probes", timeout="2s")
    # A stopped guard neither kills its worker nor reports.
    struck = lab.python.plant("nll_loss_forward", "freeze_guard")
    lab.save()
    with monkeypatch.context() as patched:
        for name, value in lab.variables.items():
            patched.setenv(name, value)
        with observed_engine(load_configuration(Overrides(config=str(lab.config)))) as engine:
            with monkeypatch.context() as unkillable:
                unkillable.setattr(os, "killpg", lambda *_: None)
                unkillable.setattr("psutil.Process.kill", lambda _: None)
                status = check_once(engine, [], RoundPlan())
            assert (status.health, struck()) == ("failed", 1)
            assert "outlived SIGKILL" in status.findings[0].evidence[-1]

    status = lab.check()
    assert ("will not die" in status["gpus"][0]["waiting"], causes(status), struck()) == (
        True,
        {"gpu_hang"},
        1,
    )
    assert "stuck in the driver" in lab.run("pause", "--wait", "200ms").stderr
    for worker in lab.workers():
        worker.send_signal(signal.SIGKILL)
    eventually(lambda: not lab.workers())
    assert lab.run("pause", "--gpu", gpu.id).returncode == 0


def test_no_sampler_is_stacked_on_one_that_another_command_left_stuck(lab):
    lab.add_nvidia()
    lab.state.mkdir()
    lock = driver_lock(lab.folder / "state")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stuck:
        lock.try_acquire()
        lock.note_survivors(group_members(stuck.pid))
        lock.release()
        assert "cannot be killed" in lab.check("--no-probes")["gpus"][0]["missing_evidence"]
    assert lab.check("--no-probes")["exit"] == 0
