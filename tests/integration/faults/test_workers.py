"""Workers that flood, fork or will not die."""

import contextlib

import psutil
import pytest

from tests.support.doubles.unkillable import unkillable
from tests.support.faults import await_passes
from tests.support.lab import causes, command_line, eventually, failures, finding


def resident_mib(daemon):
    """At its highest so far."""
    with open(f"/proc/{daemon.process.pid}/status") as status:
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.slow
@pytest.mark.parametrize("text", ["ab\n", "no end of line"])
def test_an_endless_flood_is_cut_off_at_the_deadline_in_bounded_memory(rig, text):
    rig.add_nvidia()
    rig.configure("probes", interval="500ms", timeout="2s")
    daemon = rig.daemon()
    daemon.until_health("healthy")
    before = resident_mib(daemon)
    rig.python.plant("case", "flood", text=text, times=1)
    eventually(lambda: daemon.total("failures_total", source="probe"))
    await_passes(daemon)
    daemon.until_health("healthy")
    assert resident_mib(daemon) < before + 60
    [event] = rig.events("failure")
    assert (event["result"]["outcome"], len(str(event)) < 20_000) == ("timeout", True)
    rig.stop_and_find_nothing_left(daemon)


@pytest.mark.parametrize("argv", [["sleep", "3600"], ["sh", "-c", "trap '' TERM; yes >&3"]])
def test_what_a_worker_detaches_ends_with_it_and_delays_nothing(rig, argv):
    rig.add_nvidia()
    struck = rig.python.plant("init", "detach", argv=argv)
    status = rig.check()
    assert (status["health"], failures(status), struck()) == ("healthy", {}, 1)
    assert rig.processes() == []


def test_what_a_worker_detaches_ends_with_a_killed_daemon(rig):
    rig.add_nvidia()
    rig.python.plant("init", "detach", argv=["sleep", "3600"])
    rig.python.plant("case", "hang_deaf")
    daemon = rig.daemon()
    eventually(lambda: "sleep 3600" in map(command_line, rig.processes()))
    daemon.process.kill()
    eventually(lambda: not rig.processes())


@pytest.mark.slow
def test_a_worker_that_cannot_be_reaped_stops_only_its_own_gpu(rig):
    good, bad = rig.add_nvidia(), rig.add_nvidia()
    rig.configure("probes", interval="500ms", timeout="5s")
    struck = rig.python.plant("case", "hang", gpu=bad.uuid, times=1)
    daemon = rig.daemon()
    eventually(struck)

    def on_bad():
        return [each for each in rig.workers() if each.environ().get("CUDA_VISIBLE_DEVICES") == bad.uuid]

    eventually(lambda: daemon.total("probe_runs_total", gpu=good.id, outcome="pass"))
    [worker] = [each for each in on_bad() if not each.children()]
    with contextlib.ExitStack() as stuck:
        try:
            stuck.enter_context(unkillable(worker.pid))
        except PermissionError:
            pytest.skip("tracing is forbidden here")
        assert "outlived SIGKILL" in str(finding(daemon.until_health("failed"), "gpu_hang"))
        await_passes(daemon, 2, gpu=good.id)
        daemon.stop()
        daemon = rig.daemon()
        status = daemon.until(lambda status: status["gpus"] and status["gpus"][1]["waiting"])
        assert f"process {worker.pid}, will not die" in status["gpus"][1]["waiting"]
        assert (daemon.get("/healthz"), causes(status)) == ("ok\n", {"gpu_hang"})
    daemon.until(lambda status: not status["gpus"][1]["waiting"])
    # The case that wedged a GPU runs again only on an operator's word.
    rig.run("clear", "--gpu", bad.id)
    daemon.until_health("healthy")
    children = psutil.Process(daemon.process.pid).children
    eventually(lambda: len(children()) == 1, "only the sampler to be left")
    rig.stop_and_find_nothing_left(daemon)


def test_a_round_that_breaks_stops_neither_the_readings_nor_later_rounds(rig):
    gpu = rig.add_nvidia()
    rig.configure("probes", interval="500ms")
    obstacle = rig.state / f"gpu-{gpu.id}.lock"
    obstacle.mkdir(parents=True)
    with rig.start("run") as process:
        try:
            next(line for line in process.stderr if "the probe loop failed" in line)
            gpu.set(milliwatts=99_000)
            eventually(lambda: rig.json("status")["gpus"][0]["readings"]["power_watts"] == 99)
            obstacle.rmdir()
            eventually(lambda: rig.json("status")["health"] == "healthy")
        finally:
            process.terminate()
