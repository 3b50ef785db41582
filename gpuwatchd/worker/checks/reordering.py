"""Telling a changing order of summation from a fault, where calls differ by no more than rounding."""

from __future__ import annotations

import time

from .bounds import Reference
from .differences import Difference, difference
from .verifier import Verifier
from .workload import Kernel, Workload

_DIFFERENCES_KEPT = 3
_TRIAL_CALLS = 32
_TRIAL_SECONDS = 0.5
# No kernel splits its sums for a patch of the output this small.
_BURST_ELEMENTS = 512
# How near to halfway a sum must lie, as a share of its row. Long sums need the wider margin, which one or two
# flipped bits would too often meet by chance.
_TIE_MARGIN = 2.0**-20
_TIES_MARGIN = 2.0**-15
_SEVERAL_TIES = 4


class OddCalls:
    """The calls of one workload that differed from its usual output, within rounding."""

    def __init__(self, workload: Workload, verifier: Verifier) -> None:
        self._workload = workload
        self._verifier = verifier
        self.numbers: list[int] = []
        # How the first few differed.
        self.differences: list[Difference] = []
        self._all_ties = workload.rounds_once

    @property
    def wants_details(self) -> bool:
        return len(self.differences) < _DIFFERENCES_KEPT

    def add_details(self, found: Difference, reference: Reference) -> None:
        self.differences.append(found)
        margin = _TIES_MARGIN if found.distinct_values >= _SEVERAL_TIES else _TIE_MARGIN
        self._all_ties = self._all_ties and reference.distance_from_halfway(found) <= margin

    def are_reordered(self) -> bool:
        if self._workload.may_reorder:
            return True
        # Rounding to half precision hides a new order, but for the few sums halfway between two values.
        narrow = self.differences[0].actual.element_size() < 4
        if self._all_ties if narrow else any(map(_covers_a_tile, self.differences)):
            return True
        cancelling = self._workload.cancelling()
        changes = self._changes(cancelling or self._workload.kernel(0))
        if any(found and found.is_widespread for found in changes):
            return True
        # Attention rounds on the way too, so its ties cannot be recognised. They look like a frequent fault,
        # which the order-free check then finds.
        hidden = narrow and cancelling is None and self._workload.has_order_free_operands
        return hidden and 4 * sum(map(bool, changes)) >= len(changes)

    def _changes(self, kernel: Kernel) -> list[Difference | None]:
        """How each of some more calls differs from the one before."""
        device, deadline = self._verifier.device, time.monotonic() + _TRIAL_SECONDS
        changes: list[Difference | None] = []
        previous = None
        while len(changes) < _TRIAL_CALLS and (len(changes) < 4 or time.monotonic() < deadline):
            output = device.timed(kernel.call)[0][0]
            self._verifier.coverage.flops_executed += kernel.flops
            if previous is not None:
                changes.append(found := difference(output, previous))
                if found and found.is_widespread:
                    break
            previous = output
        return changes


def _covers_a_tile(found: Difference) -> bool:
    return found.is_widespread and found.box > _BURST_ELEMENTS
