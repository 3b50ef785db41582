"""Timing the throughput cases on one GPU, in many short and fresh workers."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from gpuwatchd.engine.assembly import Engine
from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import STARTUP, ProbeRun, Result
from gpuwatchd.model.snapshot import TimedWorker, Timing
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.probing.attempts import AttemptReader
from gpuwatchd.probing.leases import Lease
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.runner import ProbeRunner
from gpuwatchd.upgrade.cpu_state import OtherWork, control_seconds
from gpuwatchd.upgrade.stacks import is_same_build
from gpuwatchd.upgrade.statistics import typical_seconds
from gpuwatchd.worker.cases import FULL_PROBES, RUNG, THROUGHPUT, Case, cases_of, ladder


@dataclass
class TimingSeries:
    """The timings of one environment on one GPU, collected from one worker after another."""

    environment: Environment
    cases: list[Case]
    workers: list[TimedWorker] = field(default_factory=list)
    failures: list[Result] = field(default_factory=list)
    software: set[Software] = field(default_factory=set)
    _passes: dict[tuple[object, ...], list[Result]] = field(default_factory=lambda: defaultdict(list))

    def note(self, probe_run: ProbeRun) -> None:
        if probe_run.software:
            if not all(is_same_build(probe_run.software, each) for each in self.software):
                # Timings of two builds are of no use, however many there are.
                self.cases = []
            self.software.add(probe_run.software)
        for result in probe_run.results:
            if result.outcome == "pass" and result.duration_seconds:
                self._passes[result.key, tuple(result.shape.values())].append(result)
        if failures := [result for result in probe_run.results if result.counts]:
            self.failures += failures
            # A case that failed is not run again in the remaining workers.
            broken = {result.key for result in failures}
            hopeless = probe_run.wedged or any(result.hung or result.case == STARTUP for result in failures)
            self.cases = [c for c in self.cases if not hopeless and f"{c.probe}/{c.name}" not in broken]

    def timings(self) -> tuple[Timing, ...]:
        return tuple(_timing(results) for results in self._passes.values())


def reached_rungs(results: Sequence[Result], *, small: bool) -> dict[str, int]:
    """By throughput case: the largest shape that passed, as its index (rung) in the probe's `ladder`."""
    reached: dict[str, int] = {}
    for result in results:
        if THROUGHPUT in result.case and result.outcome == "pass":
            shapes = ladder(result.probe, small=small)
            if result.shape in shapes:
                reached[result.key] = max(reached.get(result.key, 0), shapes.index(result.shape))
    return reached


def rung_cases(rungs: Mapping[str, int], *, small: bool) -> list[Case]:
    """Every rung up to the given ones, so that any two snapshots have a shape in common."""
    return [
        dataclasses.replace(case, shape=shape, options={RUNG: rung})
        for probe in FULL_PROBES
        for case in cases_of(probe, small=small)
        if case.key in rungs
        for rung, shape in enumerate(ladder(probe, small=small)[: rungs[case.key] + 1])
    ]


def time_gpu(engine: Engine, gpu: Gpu, all_series: Sequence[TimingSeries], plan: RoundPlan) -> str | None:
    """Run the workers of each series, alternating between series. Return why it stopped early, if it did."""
    wanted = engine.configuration.settings.upgrade.workers
    if not any(series.cases for series in all_series):
        return None
    with engine.leases.take([gpu], plan) as lease, ThreadPoolExecutor(1, "reading") as reader:
        for lap in range(wanted):
            # ABBA, so that a steady drift favours neither.
            for series in reversed(all_series) if lap % 2 else all_series:
                if not series.cases or len(series.workers) > lap:
                    continue
                if reason := lease.interruption() or _run_worker(engine, gpu, series, plan, lease, reader):
                    return reason
    return None


def _run_worker(
    engine: Engine, gpu: Gpu, series: TimingSeries, plan: RoundPlan, lease: Lease, reader: ThreadPoolExecutor
) -> str | None:
    readings: list[Future[Readings]] = []
    settings = engine.configuration.settings
    progress = f"timing/worker {len(series.workers) + 1} of {settings.upgrade.workers}"
    # The first probe's largest shape in its last dtype, by when the GPU has been at work for a while.
    heaviest = [case for case in series.cases if case.probe == series.cases[0].probe][-1]

    def on_case(key: str) -> None:
        if key == heaviest.key and gpu.vendor != "cpu":
            readings.append(reader.submit(_read, engine, gpu, plan))

    if plan.on_case:
        plan.on_case(gpu.id, series.environment.name, progress)
    lease.on_case = on_case
    attempts = AttemptReader(gpu, series.environment, plan.seed, engine.classifier)
    probe_runner = ProbeRunner(
        attempts, settings.probes, lease, None, free_bytes=lease.free_bytes.get(gpu.id)
    )
    other_work = OtherWork() if gpu.vendor == "cpu" else None
    probe_run = probe_runner.probe_run(series.cases, {})
    lease.note_survivors(probe_runner.survivors)
    if any(result.failed for result in probe_run.results):
        # Recorded as unfinished, because passing a few of a probe's cases proves nothing about the others.
        engine.rounds.record_outside_round(replace(probe_run, unfinished=frozenset(probe_run.probes)))
    if probe_run.interruption and not any(result.counts for result in probe_run.results):
        return probe_run.interruption
    series.note(probe_run)
    series.workers.append(_state(readings[0].result() if readings else Readings(), other_work))
    return None


def _read(engine: Engine, gpu: Gpu, plan: RoundPlan) -> Readings:
    engine.host.observe(with_xid_events=plan.unattended)
    sample = engine.host.sample
    return sample.readings.get(gpu.pci_address, Readings()) if sample else Readings()


def _state(readings: Readings, other_work: OtherWork | None) -> TimedWorker:
    return TimedWorker(
        time=time.time(),
        clocks_hertz=readings.clocks_hertz,
        celsius=max((each.celsius for each in readings.temperatures), default=None),
        power_watts=readings.power_watts,
        throttle_reasons=tuple(reason for reason, active in readings.throttle_reasons.items() if active),
        other_cores=other_work.cores() if other_work else None,
        control_seconds=control_seconds() if other_work else None,
    )


def _timing(results: Sequence[Result]) -> Timing:
    seconds = tuple(result.duration_seconds or 0.0 for result in results)
    duration, flops = typical_seconds(seconds), (results[0].flops_per_second or 0.0) * seconds[0]
    typical = replace(results[0], duration_seconds=duration, flops_per_second=flops / duration)
    return Timing(**asdict(typical), seconds=seconds)
