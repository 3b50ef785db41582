"""SIGKILL, at any moment, of any of the three kinds of process."""

import contextlib
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from tests.support.faults import DOUBLE_BIT_ERROR, USERS_FAULT, await_passes, kernel_failures, passes
from tests.support.lab import causes, eventually, finding, healths


def kill_one(chance, candidates):
    with contextlib.suppress(psutil.NoSuchProcess):
        chance.choice(sorted(eventually(candidates), key=lambda process: process.pid)).kill()


def kill_daemon(lab, process):
    process.kill()
    process.wait()
    eventually(lambda: not lab.processes(), "the killed daemon's children to end")


def blames_gpu(status, gpu):
    return [
        found
        for found in status["findings"]
        if found["gpu"] in (None, gpu.id)
        and (found["severity"] == "critical" or found["blame"] == "hardware")
    ]


@pytest.mark.slow
def test_a_hundred_kills_lose_nothing_double_nothing_and_drain_nothing(rig):
    first, second, broken, held = (rig.add_nvidia() for _ in range(4))
    rig.configure("probes", interval="500ms")
    rig.python.plant("case", "dawdle", seconds=0.03)
    daemon = rig.daemon()
    daemon.until_health("healthy")
    rig.run("pause", "--gpu", held.id, "--reason", "fan")
    rig.log_xid(broken, DOUBLE_BIT_ERROR)
    daemon.until_health("failed")

    chance, logged, counted = random.Random(8), 0, 0
    victims = ["starting daemon"] * 10 + ["daemon"] * 20 + ["sampler"] * 25 + ["worker"] * 45
    chance.shuffle(victims)
    for victim in victims:
        rig.log_xid(first, USERS_FAULT, times=7)
        logged += 7
        time.sleep(chance.uniform(0, 0.5))
        if victim.endswith("daemon"):
            kill_daemon(rig, daemon.process)
            if victim == "starting daemon":
                with rig.start("run") as starting:
                    time.sleep(chance.uniform(0.1, 1.2))
                    kill_daemon(rig, starting)
            daemon = rig.daemon()
        else:
            kill_one(chance, rig.samplers if victim == "sampler" else rig.workers)
        status = daemon.until(lambda status: status["gpus"])
        assert blames_gpu(status, first) + blames_gpu(status, second) == []
        assert (healths(status)[broken.id], len(status["holds"])) == ("failed", 1)
        assert counted <= (counted := passes(daemon))

    daemon.until(lambda status: Counter(healths(status).values()) == {"healthy": 3, "failed": 1})
    eventually(lambda: kernel_failures(daemon, gpu=first.id) >= logged)
    assert (kernel_failures(daemon), daemon.total("kernel_records_lost_total")) == (logged + 1, 0)
    assert len(rig.events("raised", "--cause", "ecc_uncorrectable")) == len(rig.events("paused")) == 1
    rig.stop_and_find_nothing_left(daemon)
    assert rig.database_is_sound()
    assert list(rig.state.glob("*damaged*")) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_worker_that_is_killed_every_time_is_not_the_gpus_fault(rig, number):
    _, gpu = rig.add_nvidia(), rig.add_nvidia()
    rig.configure("probes", interval="500ms")
    # Words that would be critical if the worker had died of them.
    rig.python.plant("init", "say", gpu=gpu.uuid, text="CUDA error: uncorrectable ECC error encountered")
    rig.python.plant("case", "receive", gpu=gpu.uuid, signal=number)
    daemon = rig.daemon()
    status = daemon.until(causes)
    assert (status["health"], causes(status)) == ("degraded", {"crashed"})
    assert finding(status, "crashed")["blame"] == "host"
    rig.python.heal()
    daemon.until_health("healthy")


@pytest.mark.slow
def test_kills_of_workers_with_a_real_torch(lab):
    gpu = lab.add_nvidia()
    lab.configure("probes", interval="500ms")
    daemon, chance = lab.daemon(), random.Random(8)
    for _ in range(5):
        time.sleep(chance.uniform(0, 3))
        kill_one(chance, lab.workers)
        assert blames_gpu(daemon.status(), gpu) == []
    await_passes(daemon)
    daemon.until_health("healthy")
    daemon.stop(signal.SIGKILL)
    eventually(lambda: not lab.processes())
