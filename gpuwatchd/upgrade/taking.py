"""Taking snapshots: the full level, then the timings, waiting for busy GPUs."""

import contextlib
import dataclasses
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import asdict

from gpuwatchd import __version__
from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.host.inventory import is_excluded
from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import ALL_CASES, MULTI_GPU, ProbeRun, Result
from gpuwatchd.model.snapshot import Run, Snapshot, SnapshotFinding
from gpuwatchd.probing.peers import lacks_its_peers, peer_groups
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.upgrade.stacks import StackReader, environment_stack, is_same_build
from gpuwatchd.upgrade.timing import TimingSeries, reached_rungs, rung_cases, time_gpu

# The same inputs every time, so that errors can be compared.
SEED = 1
_RETRY_SECONDS = 2.0
_UPGRADED = "the environment was changed while it was being measured"

# Given a GPU's id and an environment's name: the earlier timings whose shapes are to be used again.
EarlierTimings = Callable[[str, str], Sequence[Result]]


@dataclass
class _PendingRun:
    """One environment on one GPU, while it is being measured."""

    side: int
    environment: Environment
    pending: list[str]
    results: dict[str, tuple[Result, ...]]
    series: TimingSeries | None = None
    obstacle: str | None = None
    # The software that each of its workers reported.
    software: set[Software] = field(default_factory=set)

    @property
    def outcomes(self) -> list[Result]:
        return [result for results in self.results.values() for result in results]

    def note(self, probe_run: ProbeRun) -> None:
        self.software.update(filter(None, [probe_run.software]))
        for probe in set(probe_run.probes).intersection(self.pending):
            # A failure from before an interruption stands, even if the next attempt passes.
            failures = [result for result in self.results.get(probe, ()) if result.counts]
            self.results[probe] = (
                *failures,
                *(r for r in probe_run.results_of(probe) if r.case != ALL_CASES),
            )
        # A worker that cannot start is a result, and no reason to wait.
        done = set(probe_run.probes).difference(probe_run.unfinished if probe_run.interruption else ())
        self.pending = [probe for probe in self.pending if probe not in done]
        if not (self.obstacle and set(self.pending).difference(probe_run.probes, [MULTI_GPU])):
            self.obstacle = probe_run.interruption

    def run(self, gpu: Gpu, software: Software | None) -> Run:
        """The finished run, marked as not measured if any worker ran another build than `software`."""
        series = self.series or TimingSeries(self.environment, [])
        if software and not all(is_same_build(each, software) for each in self.software | series.software):
            return Run(gpu=gpu.id, environment=self.environment.name, not_measured=_UPGRADED)
        unreached = f"{', '.join(self.pending)} did not run" if self.pending else None
        return Run(
            gpu=gpu.id,
            environment=self.environment.name,
            not_measured=self.obstacle or unreached,
            results=(*self.outcomes, *series.failures),
            timings=series.timings(),
            workers=tuple(series.workers),
        )


def take_snapshots(
    engine: Engine,
    gpus: Sequence[Gpu],
    sides: Sequence[tuple[str, Sequence[Environment]]],
    plan: RoundPlan,
    earlier_timings: EarlierTimings = lambda *_: (),
    *,
    on_change: Callable[[], None] = lambda: None,
) -> list[Snapshot]:
    """One snapshot for each side, which is a name and its environments. Two sides are interleaved."""
    sample = engine.host.sample
    if sample is None:
        raise UsageError("the host is paused, so nothing can be measured; run `gpuwatchd resume` first")
    taking = _Taking(
        engine, gpus, [each for _, each in sides], dataclasses.replace(plan, seed=SEED), on_change
    )
    taking.probe()
    with ThreadPoolExecutor(engine.configuration.settings.probes.parallel, "timing") as pool:
        list(pool.map(lambda gpu: taking.time(gpu, earlier_timings), gpus))
    if plan.stop.is_set():
        raise UsageError("interrupted")
    engine.host.observe(with_xid_events=plan.unattended)
    # A pause that has begun since does not undo the work.
    sample = engine.host.sample or sample
    now = {gpu.id: gpu for gpu in engine.host.gpus}
    stacks = StackReader(engine.configuration)
    described = stacks.gpus([now.get(gpu.id, gpu) for gpu in gpus], sample)
    with engine.rounds.report(plan.probes) as report:
        conditions = report.status(time.time()).findings
    pairing = secrets.token_hex(8) if len(sides) > 1 else None
    return [
        Snapshot(
            name=name,
            host=socket.gethostname(),
            taken=time.time(),
            gpuwatchd=__version__,
            seed=SEED,
            probes=plan.probes,
            interleaved=pairing,
            stack=stacks.host(sample),
            environments={
                each.name: environment_stack(each, engine.rounds.software.get(each.name))
                for each in environments
            },
            gpus=tuple(described),
            left_out=_left_out(engine, gpus),
            fabric_ports=None if sample.fabric_ports is None else sample.physical_ports,
            findings=findings_about(conditions, gpus, [each.name for each in environments]),
            runs=tuple(
                trial.run(gpu, engine.rounds.software.get(trial.environment.name))
                for gpu in gpus
                for trial in taking.trials[gpu.id]
                if trial.side == side
            ),
        )
        for side, (name, environments) in enumerate(sides)
    ]


def findings_about(
    conditions: Sequence[Condition], gpus: Sequence[Gpu], environments: Sequence[str]
) -> tuple[SnapshotFinding, ...]:
    places = {None, *(gpu.id for gpu in gpus), *(gpu.parent for gpu in gpus)}
    return tuple(
        SnapshotFinding(**asdict(plain(condition)), source=condition.source)
        for condition in conditions
        if condition.gpu in places and condition.environment in (None, *environments)
    )


def _left_out(engine: Engine, gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """The GPUs that were left out by choice.

    A card that is lost or that another driver has taken is not among them: an upgrade may have caused that.
    """
    chosen = {gpu.id for gpu in gpus}
    excluded = [name.lower() for name in engine.configuration.settings.exclude]
    return tuple(
        gpu.id
        for gpu in engine.host.gpus
        if gpu.id not in chosen and (gpu.state in WORKING or is_excluded(gpu, excluded))
    )


class _Taking:
    """The work in progress for `take_snapshots`: the probes, then the timings, with waits for busy GPUs."""

    def __init__(
        self,
        engine: Engine,
        gpus: Sequence[Gpu],
        sides: Sequence[Sequence[Environment]],
        plan: RoundPlan,
        on_change: Callable[[], None],
    ) -> None:
        self._on_change = on_change
        # The daemon does not wait: that would delay its next round, and it retries by itself.
        wait = 0.0 if plan.unattended else float(engine.configuration.settings.upgrade.wait)
        self._engine = engine
        self._gpus = gpus
        self._sides = sides
        self._plan = dataclasses.replace(plan, wait_seconds=min(plan.wait_seconds, wait))
        self._wait_seconds = {gpu.id: wait for gpu in gpus}
        self.trials = {
            gpu.id: [
                _PendingRun(side, environment, list(plan.probes), dict.fromkeys(plan.probes, ()))
                for side, environments in enumerate(sides)
                for environment in environments
            ]
            for gpu in gpus
        }

    def probe(self) -> None:
        alone = [probe for probe in self._plan.probes if probe != MULTI_GPU]
        self._run_rounds(self._gpus, alone, inspect=not self._plan.unattended)
        while waiting := [gpu for gpu in self._gpus if self._has_pending(gpu, alone) and self._may_wait(gpu)]:
            with self._after_a_wait(waiting):
                if free := list(filter(self._engine.leases.is_free, waiting)):
                    self._run_rounds(free, alone)
        for group in peer_groups(self._gpus) if MULTI_GPU in self._plan.probes else ():
            self._probe_together(group)

    def time(self, gpu: Gpu, earlier_timings: EarlierTimings) -> None:
        small = gpu.vendor == "cpu"
        trials = [trial for trial in self.trials[gpu.id] if set(trial.pending) <= {MULTI_GPU}]
        reached = [reached_rungs(trial.outcomes, small=small) for trial in trials]
        for trial, own in zip(trials, reached, strict=True):
            # Each side gets the shapes that the other can reach too, or those of the earlier snapshot.
            others = reached if len(self._sides) > 1 else [own]
            earlier = reached_rungs(earlier_timings(gpu.id, trial.environment.name), small=small)
            rungs = {key: earlier.get(key, min(each.get(key, own[key]) for each in others)) for key in own}
            trial.series = TimingSeries(trial.environment, rung_cases(rungs, small=small))
        all_series = [trial.series for trial in trials if trial.series]
        obstacle = time_gpu(self._engine, gpu, all_series, self._plan)
        while obstacle and self._may_wait(gpu):
            with self._after_a_wait([gpu], obstacle):
                obstacle = time_gpu(self._engine, gpu, all_series, self._plan)
        for trial in trials:
            trial.obstacle = trial.obstacle or obstacle

    def _probe_together(self, group: Sequence[Gpu]) -> None:
        if lacks_its_peers(group, self._engine.host.probeable()):
            return
        self._run_rounds(group, [MULTI_GPU])
        while all(self._has_pending(gpu, [MULTI_GPU]) and self._may_wait(gpu) for gpu in group):
            with self._after_a_wait(group):
                if all(map(self._engine.leases.is_free, group)):
                    self._run_rounds(group, [MULTI_GPU])

    def _run_rounds(self, gpus: Sequence[Gpu], probes: Sequence[str], *, inspect: bool = False) -> None:
        for side in range(len(self._sides)):
            self._run_round(gpus, side, probes, inspect=inspect)

    def _run_round(self, gpus: Sequence[Gpu], side: int, probes: Sequence[str], *, inspect: bool) -> None:
        trials = {
            (gpu.id, trial.environment.name): trial
            for gpu in gpus
            for trial in self.trials[gpu.id]
            if trial.side == side and not set(trial.pending).isdisjoint(probes)
        }
        if not trials:
            return
        plan = dataclasses.replace(
            self._plan,
            probes=tuple(probe for probe in probes if any(probe in each.pending for each in trials.values())),
            environments=frozenset(name for _, name in trials),
        )
        for probe_run in self._engine.rounds.run(gpus, plan, inspect=inspect, on_change=self._on_change):
            if trial := trials.get((probe_run.gpu.id, probe_run.environment.name)):
                trial.note(probe_run)

    def _has_pending(self, gpu: Gpu, probes: Sequence[str]) -> bool:
        return any(not set(trial.pending).isdisjoint(probes) for trial in self.trials[gpu.id])

    def _may_wait(self, gpu: Gpu) -> bool:
        can_be_free = gpu.vendor == "cpu" or (gpu.state in WORKING and gpu.selector is not None)
        return can_be_free and self._wait_seconds[gpu.id] > 0 and not self._plan.stop.is_set()

    @contextlib.contextmanager
    def _after_a_wait(self, gpus: Sequence[Gpu], obstacle: str | None = None) -> Iterator[None]:
        """Wait, then let the caller try again.

        The attempt's time counts against the limit too, or slow refusals would multiply it.
        """
        began = time.monotonic()
        for gpu in gpus:
            trials = self.trials[gpu.id]
            reason = obstacle or next(filter(None, (trial.obstacle for trial in trials)), "it is busy")
            if self._plan.on_case:
                self._plan.on_case(gpu.id, trials[0].environment.name, f"waiting/{reason}")
        self._plan.stop.wait(min(_RETRY_SECONDS, *(self._wait_seconds[gpu.id] for gpu in gpus)))
        yield
        for gpu in gpus:
            self._wait_seconds[gpu.id] -= time.monotonic() - began
