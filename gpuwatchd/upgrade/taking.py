"""Taking snapshots: the full level, then the timings, waiting for busy GPUs."""

import dataclasses
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import asdict

from gpuwatchd import __version__
from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import ALL_CASES, MULTI_GPU, Result
from gpuwatchd.model.snapshot import Run, Snapshot, SnapshotFinding
from gpuwatchd.rounds.machine import Machine
from gpuwatchd.rounds.peers import lacks_its_peers, peer_groups
from gpuwatchd.rounds.plan import RoundPlan
from gpuwatchd.upgrade.stacks import StackReader, environment_stack
from gpuwatchd.upgrade.timing import Stopwatch, reached_rungs, rung_cases, time_gpu

# The same inputs every time, so that errors can be compared.
SEED = 1
_RETRY_SECONDS = 2.0

# Given a GPU's id and an environment's name: the earlier timings whose shapes are to be used again.
Precedent = Callable[[str, str], Sequence[Result]]


@dataclass
class _Trial:
    """One environment on one GPU, while it is being measured."""

    side: int
    environment: Environment
    owed: list[str]
    results: dict[str, tuple[Result, ...]] = field(default_factory=dict)
    watch: Stopwatch | None = None
    obstacle: str | None = None

    @property
    def outcomes(self) -> list[Result]:
        return [result for results in self.results.values() for result in results]

    def run(self, gpu: Gpu) -> Run:
        watch = self.watch or Stopwatch(self.environment, [])
        return Run(
            gpu=gpu.id,
            environment=self.environment.name,
            not_measured=self.obstacle,
            results=(*self.outcomes, *watch.failures),
            timings=watch.timings(),
            workers=tuple(watch.workers),
        )


def take_snapshots(
    machine: Machine,
    gpus: Sequence[Gpu],
    sides: Sequence[tuple[str, Sequence[Environment]]],
    plan: RoundPlan,
    precedent: Precedent = lambda *_: (),
    *,
    on_change: Callable[[], None] = lambda: None,
) -> list[Snapshot]:
    """One snapshot for each side, which is a name and its environments. Two sides are interleaved."""
    _fresh_sample(machine)
    taking = _Taking(
        machine, gpus, [each for _, each in sides], dataclasses.replace(plan, seed=SEED), on_change
    )
    taking.probe()
    with ThreadPoolExecutor(machine.configuration.settings.probes.parallel, "timing") as pool:
        list(pool.map(lambda gpu: taking.time(gpu, precedent), gpus))
    if plan.stop.is_set():
        raise UsageError("interrupted")
    machine.observe(with_xid_events=plan.unattended)
    sample = _fresh_sample(machine)
    now = {gpu.id: gpu for gpu in machine.gpus}
    stacks = StackReader(machine.configuration)
    described = stacks.gpus([now.get(gpu.id, gpu) for gpu in gpus], sample)
    with machine.verdict(plan.probes) as verdict:
        conditions = verdict.status(time.time()).findings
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
                each.name: environment_stack(each, machine.software.get(each.name)) for each in environments
            },
            gpus=tuple(described),
            findings=findings_about(conditions, gpus, [each.name for each in environments]),
            runs=tuple(
                trial.run(gpu) for gpu in gpus for trial in taking.trials[gpu.id] if trial.side == side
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


def _fresh_sample(machine: Machine) -> HostSample:
    if machine.sample is None:
        raise UsageError("the host is paused, so nothing can be measured; run `gpuwatchd resume` first")
    return machine.sample


class _Taking:
    def __init__(
        self,
        machine: Machine,
        gpus: Sequence[Gpu],
        sides: Sequence[Sequence[Environment]],
        plan: RoundPlan,
        on_change: Callable[[], None],
    ) -> None:
        self._on_change = on_change
        # The daemon has its next round to think of, and comes back by itself.
        wait = 0.0 if plan.unattended else float(machine.configuration.settings.upgrade.wait)
        self._machine = machine
        self._gpus = gpus
        self._sides = sides
        self._plan = plan
        self._patience = {gpu.id: wait for gpu in gpus}
        self.trials = {
            gpu.id: [
                _Trial(side, environment, list(plan.probes))
                for side, environments in enumerate(sides)
                for environment in environments
            ]
            for gpu in gpus
        }

    def probe(self) -> None:
        alone = [probe for probe in self._plan.probes if probe != MULTI_GPU]
        for side in range(len(self._sides)):
            self._run_round(self._gpus, side, alone, inspect=not self._plan.unattended)
        while waiting := [gpu for gpu in self._gpus if self._owes(gpu, alone) and self._may_wait(gpu)]:
            self._wait(waiting)
            for gpu in filter(self._machine.turns.is_free, waiting):
                for side in range(len(self._sides)):
                    self._run_round([gpu], side, alone)
        for group in peer_groups(self._gpus) if MULTI_GPU in self._plan.probes else ():
            self._probe_together(group)

    def time(self, gpu: Gpu, precedent: Precedent) -> None:
        small = gpu.vendor == "cpu"
        trials = [trial for trial in self.trials[gpu.id] if set(trial.owed) <= {MULTI_GPU}]
        reached = [reached_rungs(trial.outcomes, small=small) for trial in trials]
        for trial, own in zip(trials, reached, strict=True):
            # Each side gets the shapes that the other can reach too, or those of the earlier snapshot.
            others = reached if len(self._sides) > 1 else [own]
            earlier = reached_rungs(precedent(gpu.id, trial.environment.name), small=small)
            rungs = {key: earlier.get(key, min(each.get(key, own[key]) for each in others)) for key in own}
            trial.watch = Stopwatch(trial.environment, rung_cases(rungs, small=small))
        watches = [trial.watch for trial in trials if trial.watch]
        while (obstacle := time_gpu(self._machine, gpu, watches, self._plan)) and self._may_wait(gpu):
            self._wait([gpu])
        for trial in trials:
            trial.obstacle = trial.obstacle or obstacle

    def _probe_together(self, group: Sequence[Gpu]) -> None:
        if lacks_its_peers(group, self._machine.probeable()):
            return
        while True:
            for side in range(len(self._sides)):
                self._run_round(group, side, [MULTI_GPU])
            if not all(self._owes(gpu, [MULTI_GPU]) and self._may_wait(gpu) for gpu in group):
                return
            while not all(map(self._machine.turns.is_free, group)) and all(map(self._may_wait, group)):
                self._wait(group)
            self._wait(group)

    def _run_round(
        self, gpus: Sequence[Gpu], side: int, probes: Sequence[str], *, inspect: bool = False
    ) -> None:
        trials = {
            (gpu.id, trial.environment.name): trial
            for gpu in gpus
            for trial in self.trials[gpu.id]
            if trial.side == side and not set(trial.owed).isdisjoint(probes)
        }
        if not trials:
            return
        plan = dataclasses.replace(
            self._plan,
            probes=tuple(probe for probe in probes if any(probe in each.owed for each in trials.values())),
            environments=frozenset(name for _, name in trials),
        )
        for visit in self._machine.run_round(gpus, plan, inspect=inspect, on_change=self._on_change):
            if trial := trials.get((visit.gpu.id, visit.environment.name)):
                for probe in set(visit.probes).intersection(trial.owed):
                    trial.results[probe] = tuple(r for r in visit.results_of(probe) if r.case != ALL_CASES)
                trial.results = {probe: trial.results.get(probe, ()) for probe in self._plan.probes}
                trial.owed = [
                    each for each in trial.owed if each in visit.unfinished or each not in visit.probes
                ]
                # A worker that cannot start is a result, and no reason to wait.
                if not visit.interruption:
                    trial.owed = [each for each in trial.owed if each not in visit.probes]
                kept = trial.obstacle if probes == [MULTI_GPU] and set(trial.owed) - {MULTI_GPU} else None
                trial.obstacle = kept or visit.interruption

    def _owes(self, gpu: Gpu, probes: Sequence[str]) -> bool:
        return any(not set(trial.owed).isdisjoint(probes) for trial in self.trials[gpu.id])

    def _may_wait(self, gpu: Gpu) -> bool:
        can_be_free = gpu.vendor == "cpu" or (gpu.state in WORKING and gpu.selector is not None)
        return can_be_free and self._patience[gpu.id] > 0 and not self._plan.stop.is_set()

    def _wait(self, gpus: Sequence[Gpu]) -> None:
        seconds = min(_RETRY_SECONDS, *(self._patience[gpu.id] for gpu in gpus))
        for gpu in gpus:
            self._patience[gpu.id] -= seconds
            reason = next(filter(None, (trial.obstacle for trial in self.trials[gpu.id])), "it is busy")
            if self._plan.on_case:
                self._plan.on_case(gpu.id, self.trials[gpu.id][0].environment.name, f"waiting/{reason}")
        self._plan.stop.wait(seconds)
