"""A loop of the daemon that keeps failing, and a standard error that no one reads."""

import contextlib
import os

import pytest

from tests.support.lab import eventually


@pytest.fixture
def full_pipe():
    """The writing end of a pipe that has no room."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    yield writing
    os.close(writing)
    os.close(reading)


def test_a_probe_loop_that_keeps_failing_makes_a_healthy_gpu_unknown_until_it_works(rig):
    card = rig.add_amd()
    rig.configure("probes", interval="200ms")
    daemon = rig.daemon()
    daemon.until_health("healthy")
    lock, link = rig.state / f"gpu-{card.id}.lock", rig.folder / "link"
    link.symlink_to("/")
    link.replace(lock)
    status = daemon.until_health("unknown")
    assert "the probe loop keeps failing" in status["gpus"][0]["missing_evidence"]
    assert (daemon.ask("/healthz")[0], rig.run("status").returncode) == (503, 3)
    lock.unlink()
    daemon.until_health("healthy")
    assert daemon.ask("/healthz") == (200, "ok\n")
    # Its log has a traceback, which the lab would object to.
    rig._daemons.remove(daemon)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0


def test_a_full_standard_error_holds_up_neither_the_verdict_nor_a_stop(rig, full_pipe):
    card = rig.add_amd()
    daemon = rig.start("run", stdout=full_pipe, stderr=full_pipe)
    eventually(lambda: rig.json("status").get("health") == "healthy")
    card.bind(None)
    eventually(lambda: rig.json("status")["health"] == "failed")
    daemon.terminate()
    assert daemon.wait(120) == 0


def test_a_full_standard_error_does_not_hold_up_the_thread_that_supervises_a_check(rig, full_pipe):
    rig.add_amd()
    check = rig.start("check", stderr=full_pipe)
    assert check.communicate(timeout=120)[0].startswith("HEALTHY")
