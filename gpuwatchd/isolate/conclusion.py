"""Putting the verdict, the boundaries and the workarounds together."""

from gpuwatchd.isolate.boundaries import narrowed_axes, smallest_failing
from gpuwatchd.isolate.context import parameters_of
from gpuwatchd.isolate.evidence import Evidence, Observation
from gpuwatchd.isolate.results import Boundary, Isolation, Rate, Trial
from gpuwatchd.isolate.verdict import judge
from gpuwatchd.isolate.workarounds import workarounds
from gpuwatchd.model.text import printable

_WORKAROUNDS_NAMED = 3


def conclude(evidence: Evidence, *, stopped: str | None = None, seconds: float = 0.0) -> Isolation:
    context, own = evidence.context, evidence.unchanged
    verdict = judge(evidence)
    boundaries = tuple(axis.boundary() for axis in narrowed_axes(evidence))
    found = workarounds(evidence)
    operator = next(
        (each.operator for each in evidence.observations if each.operator and evidence.shows_the_fault(each)),
        None,
    )
    clauses = [verdict.reason]
    clauses += [f"the operator is {operator}"] if operator else []
    if verdict.kind != "follows_kernel":
        clauses += [f"it starts at exactly {_size(each)}" for each in boundaries if each.exact]
        avoiding = ", or ".join(each.summary for each in found[:_WORKAROUNDS_NAMED])
        clauses += [f"to avoid it, {avoiding}"] if found else []
    clauses += [f"the trials stopped because {stopped}"] if stopped else []
    sentence = printable("; ".join(clauses))
    return Isolation(
        probe=context.start.case.probe,
        case=context.failure.case,
        gpu=context.start.gpu.id,
        environment=context.start.environment.name,
        seed=context.failure.seed,
        cause=_cause(evidence, verdict.blame),
        message=context.failure.message,
        reproduced=bool(own.failures),
        verdict=verdict.kind,
        blame=verdict.blame,
        summary=f"{sentence[0].upper()}{sentence[1:]}.",
        to_settle=verdict.to_settle,
        rate=_rate(evidence),
        smallest_failing=parameters_of(smallest_failing(evidence).case) if own.failures else None,
        boundaries=boundaries,
        operator=operator,
        workarounds=tuple(found),
        trials=tuple(_trial(evidence, each) for each in evidence.observations),
        stopped=stopped,
        seconds=seconds,
    )


def _rate(evidence: Evidence) -> Rate | None:
    own, (wrong_calls, calls) = evidence.unchanged, evidence.calls
    counted = {"wrong_calls": wrong_calls, "calls": calls} if calls else {}
    return Rate(failures=own.failures, trials=own.runs, **counted) if own.runs else None


def _size(boundary: Boundary) -> str:
    return f"{boundary.dimension} {boundary.smallest_failing}"


def _cause(evidence: Evidence, blame: str) -> str | None:
    cause = evidence.context.failure.cause
    return "silent_corruption" if (cause, blame) == ("wrong_result", "hardware") else cause


def _trial(evidence: Evidence, observation: Observation) -> Trial:
    step, result = observation.step, observation.result
    return Trial(
        factor=step.factor,
        change=step.change,
        gpu=step.setup.gpu.id,
        environment=step.setup.environment.name,
        parameters=parameters_of(step.setup.case),
        outcome=result.outcome,
        same_failure=evidence.is_the_failure(result),
        cause=result.cause,
        message=result.message,
        seconds=observation.seconds,
    )
