"""Which GPUs are due for the full level: daily, after a change of stack, and sooner after a failure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuwatchd.daemon.backoff import Backoff
from gpuwatchd.daemon.baseline_keeper import ROUNDS_BEFORE_RETRY, BaselineKeeper
from gpuwatchd.diagnosis.health import passed
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import ProbeRecord, probe_key
from gpuwatchd.model.results import MULTI_GPU, Visit
from gpuwatchd.rounds.case_list import every_probe
from gpuwatchd.rounds.machine import Machine
from gpuwatchd.rounds.peers import lacks_its_peers, peer_groups
from gpuwatchd.rounds.plan import RoundPlan

# A machine that has just come up has enough to do.
_FIRST_RUN_SECONDS = 600
# Working out what is due reads every record, so it is not done at every wake-up unless a round has ended.
_LOOK_EVERY_SECONDS = 30


class FullRound(NamedTuple):
    gpus: list[Gpu]
    environments: frozenset[str]
    probes: tuple[str, ...]


class _Due(NamedTuple):
    environments: frozenset[str]
    probes: tuple[str, ...]


class FullLevel:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._quick = machine.configuration.quick_probes
        self._settings = settings = machine.configuration.settings.probes
        self._probes = [probe for probe in every_probe(machine.configuration) if probe not in self._quick]
        self._backoff = Backoff(first=min(5.0, settings.interval), longest=settings.full_interval)
        self._first_run = time.monotonic() + min(_FIRST_RUN_SECONDS, settings.full_interval)
        self._next_look = 0.0
        self._keeper = BaselineKeeper(machine) if machine.configuration.settings.upgrade.baselines else None
        self._had_round = False
        # By GPU and environment, so that a change is noticed even before the first run.
        with machine.store.reading() as ledger:
            self._first_stacks = {
                (record.gpu, record.environment): record.stack for record in ledger.probes.values()
            }

    def look_again(self) -> None:
        self._next_look = 0.0
        self._had_round = True

    def run_what_is_due(self, plan: RoundPlan, on_change: Callable[[], None]) -> None:
        if not self._settings.full or time.monotonic() < self._next_look:
            return
        keeper = self._keeper
        if keeper and self._had_round:
            self._had_round = False
            if keeper.notice_changes():
                on_change()
        # A measurement for a baseline includes the full level, so it goes first.
        owed = keeper.due(self._wants_first_baseline) if keeper else {}
        if keeper and keeper.measure(owed, plan, on_change):
            return
        if due := self._next_round():
            full = replace(plan, probes=due.probes, environments=due.environments)
            self._note(self._machine.run_round(due.gpus, full, inspect=False, on_change=on_change))

    def _wants_first_baseline(self, gpu: Gpu) -> bool:
        return time.monotonic() >= self._first_run or bool(self._due(gpu).probes)

    def _next_round(self) -> FullRound | None:
        """Idle GPUs that are due for the same probes, if there are any."""
        gpus = self._machine.probeable()
        due = {gpu.id: self._due(gpu) for gpu in gpus}
        if not any(each.probes for each in due.values()):
            self._next_look = time.monotonic() + min(_LOOK_EVERY_SECONDS, self._settings.interval)
            return None
        sound = [gpu for gpu in gpus if due[gpu.id].environments]
        free = [gpu for gpu in sound if self._backoff.allows(gpu.id) and self._machine.turns.is_free(gpu)]
        for gpu in free:
            if alone := tuple(probe for probe in due[gpu.id].probes if probe != MULTI_GPU):
                alike = [other for other in free if due[other.id] == due[gpu.id]]
                return FullRound(alike, due[gpu.id].environments, alone)
        for group in peer_groups(sound):
            shared = frozenset.intersection(*(due[gpu.id].environments for gpu in group))
            wanted = shared and any(MULTI_GPU in due[gpu.id].probes for gpu in group)
            if wanted and all(gpu in free for gpu in group) and not lacks_its_peers(group, gpus):
                return FullRound(group, shared, (MULTI_GPU,))
        return None

    def _note(self, visits: Sequence[Visit]) -> None:
        ran = {probe for visit in visits for probe in visit.probes}
        self._backoff.note(visits, still_due=lambda gpu: not ran.isdisjoint(self._due(gpu).probes))

    def _due(self, gpu: Gpu) -> _Due:
        """Where the quick level does not pass, the full one has nothing to add, and may do harm."""
        with self._machine.verdict(self._quick) as verdict:
            records = [] if verdict.missing_evidence(gpu) else verdict.records([gpu], self._quick)
            quick = {
                record.environment: record
                for record in records
                if passed([each for each in records if each.environment == record.environment])
            }
            stored = verdict.ledger.probes
            probes = tuple(
                probe
                for probe in self._probes
                if any(
                    self._is_due(stored.get(probe_key(gpu.id, name, probe)), latest)
                    for name, latest in quick.items()
                )
            )
        return _Due(frozenset(quick), probes)

    def _is_due(self, record: ProbeRecord | None, quick: ProbeRecord) -> bool:
        if record is None:
            first_stack = self._first_stacks.setdefault((quick.gpu, quick.environment), quick.stack)
            return first_stack != quick.stack or time.monotonic() >= self._first_run
        lifetime: float = self._settings.full_interval
        if record.outcome not in ("pass", "skipped"):
            lifetime = min(lifetime, ROUNDS_BEFORE_RETRY * self._settings.interval)
        # Only after a later quick round, so that a sleeping GPU is not woken for this alone.
        return record.stack != quick.stack or quick.finished - record.finished >= lifetime
