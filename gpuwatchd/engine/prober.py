"""Probing GPUs side by side: on each, a visit by every environment."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from msgspec.structs import replace

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.gpu_states import just_booted, may_be_too_early
from gpuwatchd.diagnosis.health import stack_fingerprint
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.diagnosis.silences import reason_to_skip
from gpuwatchd.engine.case_list import cases_for, runs_in
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import probe_key
from gpuwatchd.model.results import MULTI_GPU, STARTUP, Visit
from gpuwatchd.probing.attempts import AttemptReader
from gpuwatchd.probing.leases import Turn, Turns
from gpuwatchd.probing.peers import lacks_its_peers, peer_groups
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.rotation import ROTATED_PROBE
from gpuwatchd.probing.runner import Visitor, skipped_visit
from gpuwatchd.state.storage.database import Store
from gpuwatchd.worker.cases import Case

_JUST_BOOTED = "the machine has just booted, and its driver is not ready"
_SUSPENDED = "suspended, because it hung this GPU; `gpuwatchd clear` lets it run again"


@dataclass(frozen=True, kw_only=True)
class Prober:
    """The probes of one round."""

    configuration: Configuration
    store: Store
    turns: Turns
    classifier: Classifier
    sample: HostSample
    plan: RoundPlan
    # Called from several threads, while the turn on that GPU still lasts.
    on_visit: Callable[[Visit], None]
    # With these, each worker also inspects its environment.
    inspection_options: dict[str, Any] | None = None

    def probe(self, gpus: Sequence[Gpu]) -> None:
        settings = self.configuration.settings
        # A site's model may need much of the host's memory for its reference, so GPUs take turns with those.
        models = [probe.name for probe in settings.probe if probe.model and probe.name in self.plan.probes]
        others = [probe for probe in self.plan.probes if probe != MULTI_GPU and probe not in models]
        for probes, at_once in ((others, settings.probes.parallel), (models, 1)):
            with ThreadPoolExecutor(at_once, "probe") as pool:
                try:
                    list(pool.map(self._take_turn, ([gpu] for gpu in gpus if probes), repeat(probes)))
                except BaseException:
                    self.plan.stop.set()
                    raise
        for group in peer_groups(gpus) if MULTI_GPU in self.plan.probes else ():
            self._take_turn(group, [MULTI_GPU])

    def _take_turn(self, gpus: Sequence[Gpu], probes: Sequence[str]) -> None:
        with self.turns.take(gpus, self.plan) as turn:
            if MULTI_GPU in probes and lacks_its_peers(gpus, self.sample.gpus):
                turn.refusal = "needs a second GPU; name one too, or none"
            for environment in self.configuration.environments:
                if self.plan.environments is not None and environment.name not in self.plan.environments:
                    continue
                visit = self._visit(gpus, environment, probes, turn)
                for gpu in gpus:
                    results = tuple(replace(result, gpu=gpu.id) for result in visit.results)
                    # The worker describes only its first GPU.
                    self.on_visit(
                        replace(
                            visit, gpu=gpu, results=results, device=visit.device if gpu is gpus[0] else None
                        )
                    )

    def _visit(
        self, gpus: Sequence[Gpu], environment: Environment, probes: Sequence[str], turn: Turn
    ) -> Visit:
        gpu, plan = gpus[0], self.plan
        if turn.refusal:
            return skipped_visit(gpu, environment, probes, turn.refusal)
        turn.on_case = plan.on_case and partial(plan.on_case, gpu.id, environment.name)
        reader = AttemptReader(gpu, environment, plan.seed, self.classifier)
        settings = self.configuration.settings.probes
        visitor = Visitor(reader, settings, turn, self.inspection_options, gpus[1:], turn.free_bytes[gpu.id])
        small = turn.beside_holder or gpu.vendor == "cpu"
        cases = [
            case
            for probe in probes
            for case in cases_for(
                self.configuration,
                probe,
                small=small,
                whole_memory=plan.whole_memory,
                unattended=plan.unattended,
            )
        ]
        withheld = self._withheld(gpus, environment)
        excuses = {case.key: why for case in cases if (why := self._excuse(case, gpus, environment, turn))}
        deferred = self._deferred(gpu, environment, cases).difference(withheld, excuses)
        visit = visitor.visit([case for case in cases if case.key not in deferred], withheld | excuses)
        visit = replace(visit, withheld=frozenset(withheld.keys() - excuses), deferred=deferred)
        turn.note_survivors(visitor.survivors)
        if just_booted(self.sample) and _driver_not_ready(visit):
            return replace(skipped_visit(gpu, environment, probes, _JUST_BOOTED), started_worker=True)
        return visit

    def _deferred(self, gpu: Gpu, environment: Environment, cases: Sequence[Case]) -> frozenset[str]:
        if self.plan.rotation is None:
            return frozenset()
        with self.store.reading() as ledger:
            known = ledger.environments.get(environment.name)
            record = ledger.probes.get(probe_key(gpu.id, environment.name, ROTATED_PROBE))
            conditions = list(ledger.conditions.values())
        stack = stack_fingerprint(
            gpu, self.sample.kernel_release, environment, known.software if known else None
        )
        current = (
            record if record and (record.boot_id, record.stack) == (self.sample.boot_id, stack) else None
        )
        return self.plan.rotation.deferred(cases, current, conditions, time.time())

    def _withheld(self, gpus: Sequence[Gpu], environment: Environment) -> dict[str, str]:
        """Cases that are known to fail and would do harm, each with the reason."""
        withheld: dict[str, str] = {}
        with self.store.reading() as ledger:
            for gpu in gpus:
                withheld |= self.plan.resting(ledger, gpu.id, environment.name, time.time())
                for condition in ledger.conditions.values():
                    if condition.suspends and (condition.gpu, condition.environment) == (
                        gpu.id,
                        environment.name,
                    ):
                        withheld |= dict.fromkeys(condition.cases, _SUSPENDED)
        return withheld

    def _excuse(self, case: Case, gpus: Sequence[Gpu], environment: Environment, turn: Turn) -> str | None:
        """Why a case has no business in this visit."""
        if not runs_in(self.configuration, case.probe, environment.name):
            return "configured for other environments"
        if case.probe == MULTI_GPU and len(gpus) == 1 and gpus[0].vendor != "cpu":
            return "needs two whole GPUs of one vendor"
        if turn.exclusive and case.variant in ("all_reduce", "script"):
            return "needs a second process on the GPU, which exclusive compute mode forbids"
        if turn.beside_holder and case.sizes_itself:
            return "another process holds the GPU, so only tiny cases run"
        reasons = (
            reason_to_skip(self.configuration.settings.silence, gpu, environment.name, case.key)
            for gpu in gpus
        )
        return next(filter(None, reasons), None)


def _driver_not_ready(visit: Visit) -> bool:
    failed_starts = [
        visit.diagnoses[each.key] for each in visit.results if each.counts and each.case == STARTUP
    ]
    return any(map(may_be_too_early, failed_starts)) and visit.gpu.vendor != "cpu"
