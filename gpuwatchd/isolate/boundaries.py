"""The smallest sizes that fail, as far as the trials show."""

from dataclasses import dataclass

from gpuwatchd.isolate.context import Setup
from gpuwatchd.isolate.evidence import Evidence, TrialCounts
from gpuwatchd.isolate.results import Boundary
from gpuwatchd.isolate.steps import dimensions, is_model, resized

_FAILURES_TO_BELIEVE = 2


@dataclass(frozen=True)
class Axis:
    """One dimension of a failing setup, with all else fixed."""

    evidence: Evidence
    base: Setup
    dimension: str

    @property
    def least(self) -> int:
        """The smallest size to try. A model needs a second token to predict or mask, whatever the stack."""
        return 2 if self.dimension == "tokens" and is_model(self.base.case) else 1

    def at(self, size: int) -> Setup:
        return self.base.with_case(resized(self.base.case, self.dimension, size))

    def bracket(self) -> tuple[int, int]:
        """The largest size tried below the smallest failing one (or 0), and that smallest failing size."""
        tried = self._tried()
        failing = [size for size, counts in tried.items() if counts.failures]
        high = min(failing, default=self.base.case.shape[self.dimension])
        return max((size for size in tried if size < high), default=0), high

    def boundary(self) -> Boundary:
        low, high = self.bracket()
        passing = low if low and self.evidence.avoids_it(self.at(low)) else None
        failing = self.evidence.counts_of(self.at(high))
        steady = failing.failures >= _FAILURES_TO_BELIEVE and not failing.passes
        return Boundary(
            dimension=self.dimension,
            smallest_failing=high,
            largest_passing=passing,
            exact=steady and passing == high - 1,
        )

    def _tried(self) -> dict[int, TrialCounts]:
        sizes = {each.step.setup.case.shape[self.dimension] for each in self.evidence.observations}
        return {
            size: self.evidence.counts_of(self.at(size)) for size in sizes if self.evidence.of(self.at(size))
        }


def narrowed_axes(evidence: Evidence) -> list[Axis]:
    """The bisected dimensions, each starting from the previous one's smallest failure.

    There are none for an intermittent failure.
    """
    axes = []
    base = evidence.context.start
    for dimension in [] if evidence.intermittent else dimensions(evidence.context):
        axis = Axis(evidence, base, dimension)
        low, high = axis.bracket()
        if low or axis.at(high) != base:
            axes.append(axis)
        base = axis.at(high)
    return axes


def smallest_failing(evidence: Evidence) -> Setup:
    axes = narrowed_axes(evidence)
    return axes[-1].at(axes[-1].bracket()[1]) if axes else evidence.context.start
