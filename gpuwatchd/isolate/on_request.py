"""The `isolate` command: finding the failure that the operator means, and narrowing it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from gpuwatchd.diagnosis.health import worst
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.engine.host_watcher import HostWatcher
from gpuwatchd.engine.one_off import check_once, require_evidence_of_torch
from gpuwatchd.isolate.context import Step, TrialContext
from gpuwatchd.isolate.evidence import Evidence
from gpuwatchd.isolate.narrowing import isolate
from gpuwatchd.isolate.results import Isolation
from gpuwatchd.isolate.starting_point import context_of, every_case, probe_failures
from gpuwatchd.isolate.trials import Budget, Trials
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.findings import SEVERITIES, Health
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.gpu_names import find_gpus, find_managed_gpus
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import Result
from gpuwatchd.probing.plan import RoundPlan


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the operator asks `isolate` to narrow, and with what budget."""

    probe: str
    case: str | None
    gpu_names: Sequence[str]
    # Those that the command line named come first; the others are only controls.
    environments: Sequence[Environment]
    seed: int | None
    budget: Budget


@dataclass(frozen=True)
class Answer:
    """The result of a request: the isolation, the health after it, and the evidence for a reproducer."""

    isolation: Isolation
    # Of the GPUs that the request names, or of all.
    health: Health
    evidence: Evidence | None


def isolate_on_request(engine: Engine, request: Request, plan: RoundPlan) -> Answer:
    gpus = chosen_gpus(engine.host, request.gpu_names)
    wanted = _wanted_case(engine, request, gpus)
    found = _starting_point(engine, request, gpus, wanted, with_notices=False)
    if found is None:
        status = check_once(engine, request.gpu_names, plan)
        require_evidence_of_torch(engine, status)
        found = _starting_point(engine, request, gpus, wanted, with_notices=True)
        if found is None:
            nothing = Isolation(probe=request.probe, summary=_nothing_failed(request.probe, status.results))
            return Answer(nothing, _health(engine, request), None)
    condition, context = found
    if request.seed is not None:
        context = replace(context, failure=msgspec.structs.replace(context.failure, seed=request.seed))

    def on_trial(number: int, step: Step) -> None:
        if plan.on_case:
            change = "another environment" if step.factor == "environment" else step.change
            plan.on_case(step.setup.gpu.id, step.setup.environment.name, f"trial {number}, {change}")

    trials = Trials(engine, context, plan, needs_linked_idle=False, on_trial=on_trial)
    isolation = isolate(engine, condition, trials, request.budget)
    if not plan.stop.is_set():
        engine.host.observe()
    engine.store.raise_if_unsaved()
    return Answer(isolation, _health(engine, request), trials.evidence)


def chosen_gpus(host: HostWatcher, names: Sequence[str]) -> list[Gpu]:
    named = find_managed_gpus(host.gpus, names)
    return [gpu for gpu in host.probeable() if not names or gpu in named]


def _wanted_case(engine: Engine, request: Request, gpus: Sequence[Gpu]) -> str | None:
    """The key of the case that --case names."""
    if request.case is None:
        return None
    cases = every_case(engine.configuration, request.probe, gpus[0] if gpus else CPU)
    for case in cases:
        if request.case.strip().lower() in (case.name, case.key):
            return case.key
    raise UsageError(
        f"{request.probe} has no case named {request.case!r:.60}; "
        f"use one like {cases[0].name}, as `check --json` lists them"
    )


def _starting_point(
    engine: Engine, request: Request, gpus: Sequence[Gpu], wanted: str | None, *, with_notices: bool
) -> tuple[Condition, TrialContext] | None:
    def rank(condition: Condition) -> tuple[bool, bool, int, str]:
        severity = SEVERITIES.index(condition.severity)
        return wanted not in condition.cases, condition.suspends, -severity, condition.key

    ids = {gpu.id for gpu in gpus}
    for condition in sorted(probe_failures(engine, with_notices=with_notices), key=rank):
        keys = [key for key in condition.cases if key.partition("/")[0] == request.probe]
        # The wanted case may have been skipped for being like those that failed.
        keys = [wanted] if wanted and condition.subject == request.probe else keys
        if condition.gpu in ids and (context := context_of(engine, condition, keys, request.environments)):
            return condition, context
    return None


def _nothing_failed(probe: str, results: Sequence[Result]) -> str:
    if failed := next((result for result in results if result.counts), None):
        return f"Nothing to isolate: {failed.key} fails, but not in a way that trials can narrow."
    if passes := sum(result.outcome == "pass" for result in results):
        return f"Nothing to isolate: {probe} passed {passes} case{'s' * (passes > 1)} and failed none."
    reason = next((result.message for result in results if result.message), "no GPU here can be probed")
    return f"Nothing to isolate: {probe} did not run ({reason})."


def _health(engine: Engine, request: Request) -> Health:
    with engine.rounds.report([request.probe]) as report:
        status = report.status(time.time())
    if not request.gpu_names:
        return status.health
    ids = {gpu.id for gpu in find_gpus(engine.host.gpus, request.gpu_names)}
    return worst(gpu.health for gpu in status.gpus if gpu.id in ids)
