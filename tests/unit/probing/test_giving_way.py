"""What a running worker's supervisor may wait for: nothing."""

import contextlib
import fcntl
import os
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.model.records import Hold
from gpuwatchd.probing.driver_access import DriverAccess
from gpuwatchd.probing.leases import Leases
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.state.storage.opening import open_store
from tests.support.lab import eventually


class Host:
    def __init__(self, lab, resources):
        self.card = lab.add_amd()
        lab.save()
        self.configuration = load_configuration(Overrides(config=str(lab.config)))
        self.store = resources.enter_context(contextlib.closing(open_store(self.configuration)))
        self.driver = resources.enter_context(
            contextlib.closing(DriverAccess(self.configuration, self.store))
        )
        self.gpus = self.driver.sample().gpus
        self.leases = Leases(self.configuration, self.store, self.driver)


@pytest.fixture
def host(lab):
    with contextlib.ExitStack() as resources:
        yield Host(lab, resources)


def test_a_job_is_noticed_while_another_thread_is_in_a_transaction(lab, host):
    with ThreadPoolExecutor() as pool, host.leases.take(host.gpus, RoundPlan()) as lease:
        assert lease.interruption() is None
        with host.store.changing():
            host.card.start_job(lab.root.add_process(4242))
            assert pool.submit(eventually, lease.interruption).result(60) == "a job arrived: process 4242"


def test_another_processs_pause_is_noticed_though_nothing_else_reads_the_store(host):
    with host.leases.take(host.gpus, RoundPlan()) as lease:
        assert lease.interruption() is None
        with contextlib.closing(open_store(host.configuration)) as other, other.changing() as state:
            hold = Hold(name="fan", by="ada", since=time.time())
            state.holds[hold.key] = hold
        assert eventually(lease.interruption) == "paused by ada as 'fan'"


def test_a_poll_under_way_leaves_no_sampler_after_the_driver_is_closed(host):
    monitor, polling, closed = host.driver._monitor, threading.Event(), threading.Event()
    activity, close = monitor.activity, monitor.close

    def late_activity(gpu_id):
        polling.set()
        closed.wait()
        return activity(gpu_id)

    def noted_close():
        survivors = close()
        closed.set()
        return survivors

    with (
        mock.patch.multiple(monitor, activity=late_activity, close=noted_close),
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(host.driver.activity, host.card.id)
        polling.wait()
        host.driver.close()
    assert monitor._slot._sampler is None


def test_progress_does_not_wait_for_a_full_pipe():
    reader, writer = os.pipe()
    capacity = fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)
    os.write(writer, bytes(capacity))
    with open(reader, "rb") as output, open(writer, "w") as stderr, mock.patch("sys.stderr", stderr):
        with interactive_round(["gemm"]) as plan:
            plan.on_case("cpu", "lab", "gemm/square-fp32")
            assert output.read(capacity) == bytes(capacity)
        assert output.readline() == b"probing cpu in lab: gemm\n"


def test_progress_does_not_wait_for_a_stopped_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as output, open(terminal, "w") as stderr, mock.patch("sys.stderr", stderr):
        with interactive_round(["gemm"]) as plan:
            termios.tcflow(terminal, termios.TCOOFF)
            # Long enough for a redraw to get stuck.
            for _ in range(5):
                plan.on_case("cpu", "lab", "gemm/square-fp32")
                time.sleep(0.1)
            termios.tcflow(terminal, termios.TCOON)
        eventually(lambda: b"cpu in lab: gemm/square-fp32" in output.read(1 << 16))
