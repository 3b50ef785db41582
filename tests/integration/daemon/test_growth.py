"""The work of each sample, counted in lines of Python run, grows no faster than the number of GPUs."""

import contextlib
import sys
import threading

import pytest
from tornado.httputil import RequestStartLine

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.daemon.quick_level import QuickLevel
from gpuwatchd.daemon.scheduler import Scheduler
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.diagnosis.health import stack_fingerprint
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.export.metrics import families
from gpuwatchd.export.web.messages import Request
from gpuwatchd.host.pci import BusScanner
from gpuwatchd.host.protocol import SampleRequest
from gpuwatchd.host.sampler.sources import Sources
from gpuwatchd.model.records import ProbeRecord
from gpuwatchd.model.results import Result
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.folder import prepare_state_folder
from gpuwatchd.worker.cases import FULL_PROBES, cases_of
from tests.support.steady_host import SteadyHost

SCRAPE = Request(start_line=RequestStartLine("GET", "/metrics", "HTTP/1.0"))
COUNTS = (2, 4, 16)


def lines_run(work, within=""):
    """On every thread that `work` starts too."""
    seen = []

    def trace(frame, event, _):
        if event == "line":
            seen.append(None)
        return trace if within in frame.f_code.co_filename else None

    before = sys.gettrace()
    threading.settrace(trace)
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        threading.settrace(before)
    return len(seen)


def assert_linear(lines):
    """A GPU that joins many costs what one that joins few does."""
    few, some, many = COUNTS
    early, late = (lines[1] - lines[0]) / (some - few), (lines[2] - lines[1]) / (many - some)
    assert 0 < late <= 1.005 * early, lines


def pass_every_probe(engine):
    [environment], sample = engine.configuration.environments, engine.host.sample
    with engine.store.changing() as state:
        for gpu in engine.host.gpus:
            stack = stack_fingerprint(gpu, sample.kernel_release, environment, None)
            for probe in FULL_PROBES:
                place = {"gpu": gpu.id, "environment": environment.name, "probe": probe, "outcome": "pass"}
                cases = cases_of(probe, small=False)
                results = tuple(Result(**place, case=case.name, duration_seconds=0.5) for case in cases)
                record = ProbeRecord(
                    **place, finished=sample.taken, boot_id=sample.boot_id, stack=stack, results=results
                )
                state.probes[record.key] = record


@contextlib.contextmanager
def watching(host):
    """Yields what the daemon does for each sample, with a real sampler in its own process."""
    host.save()
    configuration = load_configuration(Overrides(config=str(host.config)))
    prepare_state_folder(configuration.state_dir)
    with (
        contextlib.closing(Store(configuration.state_dir, configuration.settings.history)) as store,
        contextlib.closing(Engine(configuration, store, Classifier())) as engine,
    ):
        publisher, quick = (
            Publisher(store, Notifier()),
            QuickLevel(
                configuration, engine.host, engine.rounds, engine.leases, Scheduler(configuration.settings)
            ),
        )

        def turn():
            engine.host.observe(with_xid_events=True)
            publisher.publish(engine.rounds, configuration.quick_probes)
            assert quick.catching_up() == []

        engine.host.observe()
        pass_every_probe(engine)
        turn()
        assert publisher.metrics(SCRAPE).body.count(b'state="healthy"} 1.0') == len(host.gpus)
        yield turn, publisher


def test_the_daemons_work_is_linear(tmp_path):
    lines = []
    for count in COUNTS:
        with watching(SteadyHost(tmp_path / str(count), "amd", count)) as (turn, _):
            # Now and then handling a sample also writes to the database.
            lines.append(min(lines_run(turn, "/gpuwatchd/") for _ in range(3)))
    assert_linear(lines)


def test_the_samplers_work_is_linear(tmp_path):
    lines = []
    for count in COUNTS:
        sysroot = str(SteadyHost(tmp_path / str(count), "amd", count).root.path)
        request = SampleRequest(bus=BusScanner(sysroot).scan(), known=(), exclude=frozenset(), timeout=60)
        sources = Sources(sysroot)
        assert len(sources.answer(request).readings) == count
        lines.append(lines_run(lambda: sources.answer(request), "/gpuwatchd/"))  # noqa: B023
    assert_linear(lines)


@pytest.mark.parametrize("unchanged", [b"probe_duration_seconds", b"probe_runs_total"])
def test_a_new_reading_is_served_without_rendering_the_probes_again(tmp_path, unchanged, monkeypatch):
    host = SteadyHost(tmp_path, "amd", 1)
    with watching(host) as (turn, publisher):
        served = publisher.metrics(SCRAPE).body.count(unchanged)
        host.gpus[0].write("gpu_busy_percent", 77)
        rendered = []
        monkeypatch.setattr(
            "gpuwatchd.export.metrics.collector.family",
            lambda name, *rest: rendered.append(name) or families.family(name, *rest),
        )
        turn()
        body = publisher.metrics(SCRAPE).body
    assert b'gpuwatchd_gpu_utilization_ratio{gpu="0000:63:00.0"} 0.77' in body
    assert body.count(unchanged) == served > 2
    assert "gpu_health" in rendered
    assert unchanged.decode() not in rendered
