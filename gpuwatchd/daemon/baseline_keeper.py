"""When the daemon measures a GPU for its baseline: at first, daily, and after any change of stack."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuwatchd.diagnosis.health import passed
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.baselines import Baseline, baseline_key
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import MULTI_GPU, Result
from gpuwatchd.model.snapshot import Run, Snapshot
from gpuwatchd.rounds.book import open_book
from gpuwatchd.rounds.case_list import every_probe
from gpuwatchd.rounds.machine import Machine
from gpuwatchd.rounds.plan import RoundPlan
from gpuwatchd.upgrade.baseline_files import BaselineFiles
from gpuwatchd.upgrade.baselines import Bookkeeper, Measurement, has_changed, note_change
from gpuwatchd.upgrade.pairing import narrowed
from gpuwatchd.upgrade.stacks import StackReader, environment_stack, stack_digest
from gpuwatchd.upgrade.taking import take_snapshots
from gpuwatchd.worker.cases import QUICK_PROBES

logger = logging.getLogger(__name__)

ROUNDS_BEFORE_RETRY = 6
_WAIT_GROWTH = 4
# A twin's timings speak for this many full intervals.
_TWIN_LIFETIME = 7


class _Due(NamedTuple):
    environments: tuple[str, ...]
    # False where the quick level fails, so that the full one has nothing to add and may do harm.
    full: bool


class BaselineKeeper:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._settings = machine.configuration.settings
        self._environments = {each.name: each for each in machine.configuration.environments}
        self._stacks = StackReader(machine.configuration)
        self._files = BaselineFiles(machine.configuration.state_dir)
        self._not_before: dict[str, float] = {}

    def notice_changes(self) -> bool:
        """Return whether the stack under any baseline has changed."""
        machine, sample = self._machine, self._machine.sample
        baselines = self._baselines()
        gpus = [gpu for gpu in machine.probeable() if gpu.state == "ready"]
        if sample is None or not baselines:
            return False
        host = self._stacks.host(sample)
        changed = []
        for gpu in self._stacks.gpus(gpus, sample):
            for name, software in list(machine.software.items()):
                digest = stack_digest(host, environment_stack(self._environments[name], software))
                baseline = baselines.get(baseline_key(gpu.id, name))
                if baseline and has_changed(baseline, digest, gpu.stack):
                    logger.info("%s in %s: the stack has changed", gpu.id, name)
                    changed.append((baseline.key, digest, gpu.stack))
        if changed:
            with open_book(machine.store, sample.boot_id) as book:
                for key, digest, stack in changed:
                    if key in book.ledger.baselines:
                        note_change(book, book.ledger.baselines[key], digest, stack)
        return bool(changed)

    def due(self, may_start: Callable[[Gpu], bool]) -> dict[Gpu, _Due]:
        """`may_start` tells whether a GPU that has no baseline should get one now."""
        found = ((gpu, self._due(gpu, may_start)) for gpu in self._machine.probeable())
        return {gpu: due for gpu, due in found if due}

    def measure(self, due: dict[Gpu, _Due], plan: RoundPlan, on_change: Callable[[], None]) -> bool:
        """Measure idle GPUs that are due for the same. Return whether there were any."""
        machine = self._machine
        rested = (gpu for gpu in due if time.monotonic() >= self._not_before.get(gpu.id, 0))
        free = list(filter(machine.turns.is_free, rested))
        if not free:
            return False
        task = due[free[0]]
        gpus = [gpu for gpu in free if due[gpu] == task]
        probes = every_probe(machine.configuration) if task.full else QUICK_PROBES
        if len(gpus) < len(machine.probeable()):
            probes = tuple(probe for probe in probes if probe != MULTI_GPU)
        environments = [self._environments[name] for name in task.environments]
        # Lifted again for each one that is measured to the end.
        self._not_before |= {gpu.id: time.monotonic() + self._settings.probes.interval for gpu in gpus}
        try:
            self._measure(gpus, environments, replace(plan, probes=probes), on_change)
        except (UsageError, OSError) as error:
            if not plan.stop.is_set():
                logger.warning("no baseline was measured: %s", error)
        on_change()
        return True

    def _measure(
        self, gpus: list[Gpu], environments: list[Environment], plan: RoundPlan, on_change: Callable[[], None]
    ) -> None:
        machine, started = self._machine, time.time()
        software = dict(machine.software)
        name = time.strftime("daemon-%Y-%m-%dT%H:%M")
        [whole] = take_snapshots(
            machine, gpus, [(name, environments)], plan, self._precedent, on_change=on_change
        )
        # What was upgraded while it ran is neither the old stack nor the new.
        if self.notice_changes() or software != machine.software:
            return
        parts = (
            (gpu, narrowed(whole, gpus=[gpu.id], environments=[each.name]))
            for gpu in gpus
            for each in environments
        )
        measurements = [
            Measurement(gpu, part, self._files.write(part), started)
            for gpu, part in parts
            if not part.runs[0].not_measured
        ]
        twins = [self._twins(new, measurements) for new in measurements]
        with open_book(machine.store, boot_id(str(machine.configuration.sysroot))) as book:
            keeper = Bookkeeper(book, self._files, self._settings.upgrade, family=max(1, len(measurements)))
            for new, others in zip(measurements, twins, strict=True):
                keeper.enter(
                    book.ledger.baselines.get(baseline_key(new.gpu.id, new.run.environment)), new, others
                )
            for event in book.ledger.new_events:
                if event.kind == "compared":
                    logger.info("%s in %s", event.gpu, event.reason)
        for gpu in gpus:
            if sum(new.gpu == gpu for new in measurements) == len(environments):
                del self._not_before[gpu.id]
        if machine.store.error is None:
            self._files.remove_unused(self._baselines().values())

    def _due(self, gpu: Gpu, may_start: Callable[[Gpu], bool]) -> _Due | None:
        with self._machine.verdict(QUICK_PROBES) as verdict:
            if verdict.sample is None or verdict.missing_round(gpu, verdict.sample):
                return None
            records = verdict.records([gpu], QUICK_PROBES)
            baselines = dict(verdict.ledger.baselines)
        sound, broken = [], []
        for name in self._environments:
            own = [record for record in records if record.environment == name]
            baseline = baselines.get(baseline_key(gpu.id, name))
            if name not in self._machine.software:
                continue
            if not passed(own):
                broken += [name] if baseline and baseline.owes_comparison else []
            elif self._is_stale(baseline, own[0].finished) if baseline else may_start(gpu):
                sound.append(name)
        return _Due(tuple(broken or sound), full=not broken) if broken or sound else None

    def _is_stale(self, baseline: Baseline, last_round: float) -> bool:
        """By the last quick round, so that a sleeping GPU is not woken for this alone."""
        probes = self._settings.probes
        wait: float = probes.full_interval
        if baseline.doubts:
            wait = min(
                wait, ROUNDS_BEFORE_RETRY * probes.interval * _WAIT_GROWTH ** min(baseline.doubts - 1, 20)
            )
        # A measurement's own quick level is no later round. A clock that was set back makes it stale too.
        since = last_round - baseline.measured
        return baseline.owes_comparison or since < 0 or (since >= wait and last_round > baseline.ended)

    def _precedent(self, gpu: str, environment: str) -> Sequence[Result]:
        baseline = self._baselines().get(baseline_key(gpu, environment))
        snapshot = self._read(baseline.file) if baseline else None
        return [timing for run in snapshot.runs for timing in run.timings] if snapshot else ()

    def _twins(self, new: Measurement, measurements: Sequence[Measurement]) -> list[Run]:
        """The newest runs of the host's other cards of the same model, in the same environment and stack."""
        name, baselines = new.run.environment, self._baselines()
        digest = stack_digest(new.snapshot.stack, new.snapshot.environments[name])
        fresh = {each.gpu.id: each.run for each in measurements if each.run.environment == name}
        runs: list[Run] = []
        for gpu in self._machine.probeable():
            if gpu.id == new.gpu.id or gpu.name != new.gpu.name or gpu.parent:
                continue
            twin = baselines.get(baseline_key(gpu.id, name))
            if gpu.id in fresh:
                runs.append(fresh[gpu.id])
            elif twin and twin.stack == digest and not twin.owes_comparison:
                recent = new.started - twin.measured < _TWIN_LIFETIME * self._settings.probes.full_interval
                runs += snapshot.runs if recent and (snapshot := self._read(twin.latest_file)) else ()
        return runs

    def _read(self, file: str) -> Snapshot | None:
        with contextlib.suppress(UsageError):
            return self._files.snapshot(file)
        return None

    def _baselines(self) -> dict[str, Baseline]:
        with self._machine.store.reading() as ledger:
            return dict(ledger.baselines)
