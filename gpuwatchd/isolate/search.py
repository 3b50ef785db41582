"""Which trial comes next."""

from collections.abc import Iterator, Sequence

from gpuwatchd.isolate import steps
from gpuwatchd.isolate.boundaries import Axis, smallest_failing
from gpuwatchd.isolate.context import Step
from gpuwatchd.isolate.evidence import PASSES_TO_BELIEVE, Evidence

# One more than elsewhere, because this verdict may drain a machine.
PASSES_TO_BLAME_A_GPU = PASSES_TO_BELIEVE + 1
_FAILURES_TO_GO_ON = 3
_RUNS_TO_GIVE_UP = 6
_RUNS_FOR_A_RATE = 10
# With fewer failures, a control's passes cannot be told from luck within `_MOST_RUNS`.
_FAILURES_WORTH_A_COMPARISON = 3
_MOST_RUNS = 20


def next_trials(evidence: Evidence) -> Iterator[Step]:
    """Yield the steps to try. The caller adds each one's observation to `evidence` before the next."""
    yield from _reproduce(evidence)
    if evidence.unchanged.failures < _FAILURES_TO_GO_ON and not evidence.intermittent:
        return
    narrowing = _narrow(evidence)
    while not evidence.intermittent and (step := next(narrowing, None)):
        yield step
        if evidence.counts_of(step.setup).mixed:
            # Mixed results suggest an intermittent fault, so check that the unchanged case always fails.
            yield from _prove_steady(evidence)
    if evidence.intermittent:
        yield from _measure_rate(evidence)


def _reproduce(evidence: Evidence) -> Iterator[Step]:
    for _ in range(_RUNS_TO_GIVE_UP):
        if evidence.intermittent or evidence.unchanged.failures >= _FAILURES_TO_GO_ON:
            return
        yield steps.again(evidence.context)


def _prove_steady(evidence: Evidence) -> Iterator[Step]:
    for _ in range(_RUNS_FOR_A_RATE - evidence.unchanged.runs):
        if evidence.intermittent:
            return
        yield steps.again(evidence.context)


def _narrow(evidence: Evidence) -> Iterator[Step]:
    context = evidence.context
    controls = steps.controls(context)
    yield from controls
    yield from _confirm(evidence, _worth_confirming(evidence, controls))
    variations = steps.variations(context)
    yield from variations
    yield from _confirm(evidence, variations)
    if trace := steps.traced(context):
        yield trace
    for dimension in steps.dimensions(context):
        yield from _bisect(Axis(evidence, smallest_failing(evidence), dimension))


def _worth_confirming(evidence: Evidence, controls: Sequence[Step]) -> list[Step]:
    """The passing controls to repeat: every environment, and one GPU. A pass on the CPU decides nothing."""
    passing = [step for step in controls if evidence.counts_of(step.setup).all_passed]
    gpus = [step for step in passing if step.factor == "gpu"]
    gpus.sort(key=lambda step: not evidence.context.is_identical(step.setup.gpu))
    return [*gpus[:1], *(step for step in passing if step.factor == "environment")]


def _confirm(evidence: Evidence, candidates: Sequence[Step]) -> Iterator[Step]:
    """Repeat those that passed, between two proofs that the fault is still there."""

    def unproven() -> list[Step]:
        return [
            step
            for step in candidates
            if (counts := evidence.counts_of(step.setup)).all_passed
            and counts.passes < (PASSES_TO_BLAME_A_GPU if step.factor == "gpu" else PASSES_TO_BELIEVE)
        ]

    if unproven():
        yield from _check_still_failing(evidence)
        while pending := unproven():
            yield from pending
        yield from _check_still_failing(evidence)


def _check_still_failing(evidence: Evidence) -> Iterator[Step]:
    if not evidence.shows_the_fault(evidence.observations[-1]):
        yield steps.again(evidence.context)


def _bisect(axis: Axis) -> Iterator[Step]:
    evidence = axis.evidence

    def step(size: int) -> Step:
        return Step("size", f"{axis.dimension} {size}", axis.at(size))

    while True:
        low, high = axis.bracket()
        below = evidence.counts_of(axis.at(low))
        if high - low > 1 and high > axis.least:
            # The smallest comes first: most faults do not depend on the size at all.
            yield step((low + high) // 2 if low else axis.least)
        elif below.all_passed and below.passes < PASSES_TO_BELIEVE:
            yield step(low)
        else:
            break
    if below.all_passed:
        # Run after the passes, so that it also shows that the fault was still there.
        yield step(high)
        yield from _check_still_failing(evidence)


def _measure_rate(evidence: Evidence) -> Iterator[Step]:
    """Alternate the failing setup with its controls, so that a burst of faults hits them alike."""
    context = evidence.context
    controls = steps.controls(context)
    yield from (step for step in controls if not evidence.of(step.setup))
    compared = _worth_confirming(evidence, controls)
    for _ in range(_MOST_RUNS - evidence.unchanged.runs):
        own = evidence.unchanged
        undecided = [
            step
            for step in compared
            if evidence.counts_of(step.setup).all_passed and not evidence.avoids_it(step.setup)
        ]
        if own.runs >= _RUNS_FOR_A_RATE and (not undecided or own.failures < _FAILURES_WORTH_A_COMPARISON):
            return
        yield from undecided
        yield steps.again(context)
