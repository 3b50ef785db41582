"""Running the full level, or the baseline measurement that includes it, on idle GPUs that are due."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuwatchd.daemon.scheduler import Scheduler, Work
from gpuwatchd.diagnosis.health import passed
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.engine.backoff import Backoff
from gpuwatchd.engine.case_list import every_probe
from gpuwatchd.engine.due import probe_is_due
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import ProbeRecord, probe_key
from gpuwatchd.model.results import MULTI_GPU, ProbeRun
from gpuwatchd.probing.peers import lacks_its_peers, peer_groups
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.state.inventory import full_level_needed_since
from gpuwatchd.upgrade.baselines.keeper import BaselineKeeper


class FullRound(NamedTuple):
    """One round of the full level: the GPUs, environments and probes to run."""

    gpus: list[Gpu]
    environments: frozenset[str]
    probes: tuple[str, ...]


class _Due(NamedTuple):
    """The full-level probes that are due on a GPU, and the environments in which its quick level passes."""

    environments: frozenset[str]
    probes: tuple[str, ...]


class FullLevel:
    """Decides when the full level or a baseline measurement is due, and runs it on idle GPUs."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._quick = engine.configuration.quick_probes
        self._settings = settings = engine.configuration.settings.probes
        self._probes = [probe for probe in every_probe(engine.configuration) if probe not in self._quick]
        self._backoff = Backoff(first=min(5.0, settings.interval), longest=settings.full_interval)
        keeps_baselines = engine.configuration.settings.upgrade.baselines
        self._keeper = BaselineKeeper(engine, scheduler.next_full_run) if keeps_baselines else None
        self._nothing_was_due = False
        self._had_round = False
        # By GPU and environment, so that a change is noticed even before the first run.
        with engine.store.reading() as state:
            self._first_stacks = {
                (record.gpu, record.environment): record.stack for record in state.probes.values()
            }

    def review_again(self) -> None:
        """Work out afresh what is due at the next call. Called after each quick round."""
        self._scheduler.mark(Work.FULL_REVIEW)
        self._had_round = True

    def run_what_is_due(self, plan: RoundPlan, on_change: Callable[[], None]) -> None:
        if self._scheduler.take(Work.FULL_REVIEW):
            self._nothing_was_due = False
        if not self._settings.full or self._nothing_was_due:
            return
        keeper = self._keeper
        if self._scheduler.take(Work.CRON):
            # A back-off from the day's attempts must not push the run out of its hour.
            self._backoff.end_waits()
            if keeper:
                keeper.backoff.end_waits()
        if keeper and self._had_round:
            self._had_round = False
            if keeper.notice_changes():
                on_change()
        # A measurement for a baseline includes the full level, so it goes first.
        pending = keeper.due(self._wants_first_baseline) if keeper else {}
        if keeper and keeper.measure(pending, plan, on_change):
            return
        if due := self._next_round():
            full = replace(plan, probes=due.probes, environments=due.environments)
            self._note(self._engine.rounds.run(due.gpus, full, inspect=False, on_change=on_change))

    def _wants_first_baseline(self, gpu: Gpu) -> bool:
        return self._scheduler.is_due(Work.FIRST_FULL_RUN) or bool(self._due(gpu).probes)

    def _next_round(self) -> FullRound | None:
        """Idle GPUs that are due for the same probes, if there are any."""
        gpus = self._engine.host.probeable()
        due = {gpu.id: self._due(gpu) for gpu in gpus}
        if not any(each.probes for each in due.values()):
            self._nothing_was_due = True
            return None
        sound = [gpu for gpu in gpus if due[gpu.id].environments]
        free = [gpu for gpu in sound if self._backoff.allows(gpu.id) and self._engine.leases.is_free(gpu)]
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

    def _note(self, probe_runs: Sequence[ProbeRun]) -> None:
        ran = {probe for probe_run in probe_runs for probe in probe_run.probes}
        self._backoff.note_round(probe_runs, still_due=lambda gpu: not ran.isdisjoint(self._due(gpu).probes))

    def _due(self, gpu: Gpu) -> _Due:
        """What is due on `gpu`, in the environments where its quick level passes.

        Elsewhere the full level has nothing to add, and may do harm.
        """
        with self._engine.rounds.report(self._quick) as report:
            records = [] if report.missing_evidence(gpu) else report.records([gpu], self._quick)
            quick = {
                record.environment: record
                for record in records
                if passed([each for each in records if each.environment == record.environment])
            }
            stored, needed_since = report.state.probes, full_level_needed_since(report.state, gpu)
            probes = tuple(
                probe
                for probe in self._probes
                if any(
                    self._is_due(stored.get(probe_key(gpu.id, name, probe)), latest, needed_since)
                    for name, latest in quick.items()
                )
            )
        return _Due(frozenset(quick), probes)

    def _is_due(self, record: ProbeRecord | None, quick: ProbeRecord, needed_since: float | None) -> bool:
        """`needed_since` is set while a hardware fault waits for the full level, which no schedule delays."""
        if needed_since is not None and (
            record is None or record.boot_id != quick.boot_id or record.finished <= needed_since
        ):
            return True
        if record is None:
            first_stack = self._first_stacks.setdefault((quick.gpu, quick.environment), quick.stack)
            return first_stack != quick.stack or self._scheduler.is_due(Work.FIRST_FULL_RUN)
        return probe_is_due(record, quick, self._scheduler.next_full_run, self._settings.interval)
