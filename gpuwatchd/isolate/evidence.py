"""The trials so far, and what they show about each setup."""

import math
from dataclasses import dataclass, field

from gpuwatchd.isolate.context import Setup, Step, TrialContext
from gpuwatchd.model.results import STARTUP, Result

# One fault in a kernel surfaces as any of these, depending on which call notices it first.
GPU_FAULTS = ("hsa_exception", "illegal_memory_access", "launch_failure", "blas_execution_failed", "crashed")
PASSES_TO_BELIEVE = 4
# The chance that a control missed an intermittent fault by luck, below which its passes are believed.
_LUCK = 0.0005
# A fault in fewer than one in this many calls is intermittent, even if every trial is long enough to hit it.
_RARE_CALLS = 20


@dataclass(frozen=True)
class Observation:
    """One finished trial: what was changed, and its result."""

    step: Step
    result: Result
    seconds: float = 0.0
    operator: str | None = None


@dataclass(frozen=True)
class TrialCounts:
    """The counts of how the trials of one setup ended."""

    failures: int
    passes: int
    # Skips, and failures of another kind: no evidence either way.
    others: int

    @property
    def runs(self) -> int:
        return self.failures + self.passes

    @property
    def mixed(self) -> bool:
        return bool(self.failures and self.passes)

    @property
    def all_passed(self) -> bool:
        return bool(self.passes) and not (self.failures or self.others)


@dataclass
class Evidence:
    """The trials of one isolation so far, and the conclusions that their counts support."""

    context: TrialContext
    observations: list[Observation] = field(default_factory=list)

    @property
    def unchanged(self) -> TrialCounts:
        return self.counts_of(self.context.start)

    @property
    def intermittent(self) -> bool:
        wrong, calls = self.calls
        return self.unchanged.mixed or 0 < wrong * _RARE_CALLS < calls

    @property
    def calls(self) -> tuple[int, int]:
        """How many of the unchanged case's calls gave wrong numbers, and how many it made."""
        if self.context.failure.outcome != "wrong_result":
            return 0, 0
        results = [each.result for each in self.of(self.context.start)]
        return sum(each.wrong_calls or 0 for each in results), sum(each.calls or 0 for each in results)

    def of(self, setup: Setup) -> list[Observation]:
        return [each for each in self.observations if each.step.setup == setup]

    def counts_of(self, setup: Setup) -> TrialCounts:
        results = [each.result for each in self.of(setup)]
        failures = sum(map(self.is_the_failure, results))
        passes = sum(result.outcome == "pass" for result in results)
        return TrialCounts(failures, passes, len(results) - failures - passes)

    def is_the_failure(self, result: Result) -> bool:
        first = self.context.failure
        if not result.failed or result.known_flaw or (result.case == STARTUP) != (first.case == STARTUP):
            return False
        if result.cause == first.cause == "unclassified":
            return _exception_name(result) == _exception_name(first)
        return result.cause == first.cause or (result.cause in GPU_FAULTS and first.cause in GPU_FAULTS)

    def avoids_it(self, setup: Setup, passes: int = PASSES_TO_BELIEVE) -> bool:
        """Whether `setup` passed too often for luck, and while the fault was still there."""
        counts = self.counts_of(setup)
        if not counts.all_passed or counts.passes < passes:
            return False
        if self.intermittent:
            own = self.unchanged
            luck = math.comb(own.runs, own.failures) / math.comb(own.runs + counts.passes, own.failures)
            return luck <= _LUCK
        last_pass = max(index for index, each in enumerate(self.observations) if each.step.setup == setup)
        return any(map(self.shows_the_fault, self.observations[last_pass:]))

    def shows_the_fault(self, observation: Observation) -> bool:
        """Whether it failed in the same way and in the same place."""
        setup, start = observation.step.setup, self.context.start
        here = (setup.gpu, setup.environment) == (start.gpu, start.environment)
        return here and self.is_the_failure(observation.result)


def _exception_name(result: Result) -> str:
    return (result.message or "").partition(":")[0]
