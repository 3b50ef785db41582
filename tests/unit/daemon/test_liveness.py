"""Telling a loop that has stopped from one that is busy, and what is served meanwhile."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tornado.httputil import RequestStartLine

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.config.serving import ServingSettings
from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.daemon.liveness import Liveness
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.engine.one_off import observed_engine
from gpuwatchd.export.web.messages import Request
from gpuwatchd.process.heartbeat import Heartbeats
from tests.support.lab import eventually, healths

PROBES_STALLED = "the loop that runs the probes has stalled"
SCRAPE = Request(start_line=RequestStartLine("GET", "/metrics", "HTTP/1.0"))


class Loops:
    def __init__(self):
        self.now = 0.0
        self.heartbeats = Heartbeats(lambda: self.now)
        self.liveness = self.fresh()

    def fresh(self):
        return Liveness(TelemetrySettings(), self.heartbeats, lambda: self.now)

    def wait(self, seconds, *, watching=True, publishing=True):
        self.now += seconds
        if watching:
            self.liveness.note_watched()
        if publishing:
            self.liveness.note_published()
        return self.liveness.stall()


@pytest.fixture
def loops():
    return Loops()


def test_an_idle_probe_loop_is_no_stall(loops):
    assert loops.wait(86400) is None
    with loops.liveness.probing():
        assert loops.wait(170) is None


def test_a_long_round_stalls_only_when_its_heartbeats_stop(loops):
    with loops.liveness.probing():
        for _ in range(100):
            assert loops.wait(170) is None
            loops.heartbeats.beat()
        assert loops.wait(190) == loops.liveness.problem() == PROBES_STALLED
        assert not loops.liveness.watch_has_stalled
    assert loops.liveness.problem() is None


def test_one_stuck_thread_of_the_pool_shows_although_the_others_work(loops):
    with loops.liveness.probing(), ThreadPoolExecutor(1) as other:
        with loops.heartbeats.expected():
            loops.wait(190)
            other.submit(loops.heartbeats.beat).result()
            assert loops.liveness.stall() == PROBES_STALLED
        assert loops.liveness.stall() is None


def test_a_stuck_watch_loop_or_publisher_is_a_stall(loops):
    assert loops.wait(60, watching=False, publishing=False) is None
    assert loops.wait(10, publishing=False) == "the verdict is no longer being updated"
    assert loops.wait(100, watching=False) == "the loop that reads the host has stalled"


@pytest.mark.parametrize(("loop", "allowed"), [("probe", 2), ("watch", 120)])
def test_failures_are_a_problem_at_once_and_a_stall_if_they_go_on(loops, loop, allowed):
    liveness = loops.liveness
    for _ in range(allowed):
        liveness.note_outcome(loop, failed=True)
    assert (liveness.stall(), liveness.problem()) == (None, f"{loop} failed; see the log")
    liveness.note_outcome(loop, failed=True)
    assert liveness.stall() == f"the {loop} loop keeps failing"
    liveness.note_outcome(loop, failed=False)
    assert liveness.problem() is None


def test_reloads_do_not_hide_a_stuck_thread(loops):
    freed = threading.Event()
    stuck = threading.Thread(target=freed.wait, daemon=True)
    stuck.start()
    for threads in ([stuck], []):
        earlier, loops.liveness = loops.liveness, loops.fresh()
        loops.liveness.note_leftovers(earlier, threads)
    assert loops.wait(190) == PROBES_STALLED
    freed.set()
    stuck.join()
    assert loops.liveness.stall() is None


def test_nothing_served_says_healthy_while_the_publisher_is_stuck(lab, caplog):
    sound, unbound = lab.add_amd(), lab.add_amd()
    unbound.bind(None)
    lab.save()
    textfile, entered, freed = lab.folder / "a.prom", threading.Event(), threading.Event()

    class StuckRounds:
        def report(self, probes):
            entered.set()
            freed.wait()
            return engine.rounds.report(probes)

    with (
        observed_engine(load_configuration(Overrides(config=str(lab.config)))) as engine,
        contextlib.closing(Publisher(engine.store, Notifier({}))) as publisher,
    ):
        publisher.configure(ServingSettings(textfile=str(textfile)))
        publisher.publish(engine.rounds, ())
        green = f'gpuwatchd_gpu_health{{gpu="{sound.id}",state="healthy"}} 1.0'
        eventually(lambda: textfile.exists() and green in textfile.read_text())
        stuck = threading.Thread(target=publisher.publish, args=(StuckRounds(), ()), daemon=True)
        stuck.start()
        entered.wait()
        publisher.note_stall("it is stuck")
        for reply in (publisher.status(), publisher.summary()):
            status = json.loads(reply.body)
            assert healths(status) == {sound.id: "unknown", unbound.id: "failed"}
            assert status["gpus"][0]["missing_evidence"] == "gpuwatchd is not working: it is stuck"
        assert green not in publisher.metrics(SCRAPE).body.decode()
        assert b"badge healthy" not in publisher.page(None).body
        eventually(lambda: green.replace("healthy", "unknown") in textfile.read_text())
        assert "it is stuck; no GPU counts as healthy" in caplog.text
        freed.set()
        stuck.join()
        assert green not in publisher.metrics(SCRAPE).body.decode()
        publisher.note_stall(None)
        assert green in publisher.metrics(SCRAPE).body.decode()
