"""Checking a kernel against itself: every repeat against the others, and identical tiles against each other.

Neither is sound until this stack has shown that the kernel always sums in the same order, and everywhere.
Atomics change the order from call to call, and split-K from tile to tile. docs/probes.md has the rules.
"""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, NamedTuple, Sequence

import torch

from ..measurement import REPEATS, TILES, Comparison
from .bitwise import KnownOutput, scrub
from .bounds import Reference
from .differences import Difference, difference
from .tiles import rolled, usual_tile
from .verifier import Verifier

# Another order of summation gives another error, but not one this many times larger.
_LESS_ACCURATE = 4
_DIFFERENCES_KEPT = 3
_TRIAL_CALLS = 32
_TRIAL_SECONDS = 0.5
_ORDER_FREE_CALLS = 8


class Kernel(NamedTuple):
    """A call on fixed operands. Its first output is checked bit for bit, and all within their bounds."""

    call: Callable[[], Sequence[torch.Tensor]]
    references: Sequence[Reference]
    flops: float
    # The part of that which the first output depends on.
    share_checked: float = 1.0
    # How far the operands were rotated, in the first output's dimensions.
    shifts: tuple[int, ...] = ()
    # Overwrites those parts of the first output that may hold anything.
    tidy: Callable[[torch.Tensor], object] | None = None


class Workload:
    """What a case runs at one shape."""

    # Built on library calls whose order of summation cannot be put to the test.
    may_reorder = False
    has_order_free_operands = False
    # The share of its bound that another order of summation may cost, however accurate the usual one is.
    reordering_error = 0.25

    def kernel(self, placement: int) -> Kernel:
        """Each placement has the same data in other places, so that it meets other units."""
        raise NotImplementedError

    def cancelling(self) -> Kernel | None:
        """The kernel on terms that cancel, so that any change of order shows in most of its output."""
        return None

    def check_order_free(self, verifier: Verifier, calls: int) -> None:
        """Check the kernel on operands for which the order of summation cannot matter."""
        raise NotImplementedError


class _Call(NamedTuple):
    number: int
    output: torch.Tensor
    # Of its other outputs.
    comparisons: list[Comparison]


class Repeats:
    """The calls of one workload, from `start` to `conclude`."""

    def __init__(self, workload: Workload, verifier: Verifier) -> None:
        self._workload = workload
        self._verifier = verifier
        self._kernel: Kernel | None = None
        # Calls wait here until two agree, which makes theirs the usual output.
        self._waiting: list[_Call] = []
        self._usual: KnownOutput | None = None
        self._usual_comparison = Comparison("", 0.0, 0.0)
        # The first placement's usual tile, and how close that came to its bound.
        self._tile: tuple[torch.Tensor, float] | None = None
        self._uniform: bool | None = None
        # Calls that differed from the usual output within rounding, and how the first few did.
        self._odd_calls: list[int] = []
        self._differences: list[Difference] = []
        self._flops_compared = 0.0

    def start(self, placement: int) -> None:
        self._release()
        kernel = self._workload.kernel(placement)
        references = [reference.rolled(kernel.shifts) for reference in kernel.references]
        self._kernel = kernel._replace(references=references)

    def run(self, calls: int = 1, *, unchecked: int = 0) -> float:
        """Return the seconds of one call. The outputs are held, and checked once the clock has stopped."""
        kernel, verifier = self._kernel, self._verifier
        assert kernel is not None

        def work() -> list[Sequence[torch.Tensor]]:
            for _ in range(unchecked):
                kernel.call()
            return [kernel.call() for _ in range(calls)]

        results, seconds = verifier.device.timed(work)
        first = verifier.count(kernel.flops, unchecked + calls) + 1 - calls
        self._flops_compared += calls * kernel.flops * kernel.share_checked
        self._waiting += (_bounded(kernel, first + n, outputs) for n, outputs in enumerate(results))
        if self._usual is None:
            self._choose_usual(kernel)
        if self._usual is not None and self._waiting:
            self._check_waiting(kernel, self._usual)
        return seconds / (unchecked + calls)

    def conclude(self, *, order_free_calls: int = 0) -> None:
        """Decide what the differences were, and enter the work that was verified."""
        self._release()
        verifier, coverage = self._verifier, self._verifier.coverage
        deterministic = not (self._odd_calls and self._reorders())
        if deterministic:
            coverage.flops_verified += self._flops_compared
            for call in self._odd_calls:
                verifier.note_difference(call, self._differences[0], self._usual_comparison.tensor, REPEATS)
        coverage.deterministic = deterministic
        coverage.uniform = self._uniform if deterministic else None
        # A fault can look like another order of summation, but then it shows here too.
        doubt = (not deterministic or self._uniform is False) and not verifier.found_wrong
        if self._workload.has_order_free_operands:
            self._workload.check_order_free(verifier, _ORDER_FREE_CALLS if doubt else order_free_calls)

    def _release(self) -> None:
        while self._waiting:
            self.run()
        if self._usual is not None:
            scrub(self._usual.band)
        self._kernel = self._usual = None

    def _choose_usual(self, kernel: Kernel) -> None:
        first, *later = self._waiting[:3]
        if not later:
            return
        with self._verifier.device.working():
            confirmed = any(KnownOutput(first.output).matches([call.output for call in later]))
        if not confirmed and len(later) < 2:
            return
        usual = self._waiting.pop(0 if confirmed else 1)
        output, reference = usual.output, kernel.references[0]
        self._usual_comparison = reference.compare(output)
        alike = not self._usual_comparison.mismatch and self._compare_tiles(kernel, output)
        for comparison in (self._usual_comparison, *usual.comparisons):
            self._verifier.note(usual.number, comparison)
        rows = reference.shape[0]
        if alike and rows < len(output) and len(output) % rows == 0:
            # A band stays in the GPU's cache, which halves what a comparison reads.
            self._usual = KnownOutput(output[:rows].clone())
            scrub(output)
        else:
            self._usual = KnownOutput(output)

    def _compare_tiles(self, kernel: Kernel, output: torch.Tensor) -> bool:
        """Return whether all tiles are the same, in this placement and the ones before."""
        reference, whole = kernel.references[0], self._usual_comparison
        if self._tile is None:
            if tuple(output.shape) == reference.shape:
                self._tile = output.to("cpu", copy=True), whole.ratio
                return True
            tile = usual_tile(output, reference.expected)
            self._tile = tile, reference.compare(tile).ratio
        tile, ratio = self._tile
        beyond_rounding = self._is_beyond_rounding(whole.ratio, ratio)
        if self._uniform is False and not beyond_rounding:
            return False
        with self._verifier.device.working():
            found = difference(output, rolled(tile, kernel.shifts))
        self._uniform = found is None
        if found and (beyond_rounding or found.is_one_bit):
            self._usual_comparison = replace(whole, mismatch=found.mismatch(reference.name, TILES))
        return found is None

    def _check_waiting(self, kernel: Kernel, usual: KnownOutput) -> None:
        calls, self._waiting = self._waiting, []
        with self._verifier.device.working():
            matches = usual.matches([call.output for call in calls], then_scrub=True)
        for call, matched in zip(calls, matches):
            if not matched:
                self._weigh(call, kernel.references[0], usual)
            elif self._usual_comparison.mismatch:
                self._verifier.note(call.number, self._usual_comparison)
            for comparison in call.comparisons:
                self._verifier.note(call.number, comparison)

    def _weigh(self, call: _Call, reference: Reference, usual: KnownOutput) -> None:
        """An output that is not the usual one is wrong, unless rounding may yet explain it."""
        bounded = reference.compare(call.output)
        wrong = bounded.mismatch or self._is_beyond_rounding(bounded.ratio, self._usual_comparison.ratio)
        if not wrong and len(self._differences) >= _DIFFERENCES_KEPT:
            self._odd_calls.append(call.number)
        elif found := difference(call.output, usual.band):
            if not wrong:
                self._odd_calls.append(call.number)
                self._differences.append(found)
            elif not (bounded.mismatch and found.is_widespread):
                self._verifier.note_difference(call.number, found, reference.name, REPEATS)
        self._verifier.note(call.number, bounded)
        scrub(call.output)

    def _is_beyond_rounding(self, ratio: float, other_ratio: float) -> bool:
        """Whether one of two outputs is far less accurate than the other."""
        allowed = 1 if self._workload.may_reorder else self._workload.reordering_error
        return max(ratio, other_ratio) > max(allowed, _LESS_ACCURATE * min(ratio, other_ratio))

    def _reorders(self) -> bool:
        """Whether the odd calls are explained by an order of summation that changes."""
        if self._workload.may_reorder:
            return True
        # An output as wide as the accumulator hides no change of order.
        narrow = self._differences[0].actual.element_size() < 4
        if not narrow and any(found.is_widespread for found in self._differences):
            return True
        cancelling = self._workload.cancelling()
        changes = self._changes(cancelling or self._workload.kernel(0))
        if any(found and found.is_widespread for found in changes):
            return True
        # Otherwise a new order shows only in the few sums that lie halfway between two narrow values.
        # So does a frequent fault, which only the order-free check can tell from that.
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


def verify(workload: Workload, verifier: Verifier, *, calls: int = 2, placements: int = 1) -> float:
    """Check a workload of fixed size in a few calls, and return the seconds of one."""
    repeats = Repeats(workload, verifier)
    repeats.start(0)
    times = [repeats.run() for _ in range(calls)]
    verifier.note_compiling(times)
    while verifier.wants_more():
        repeats.run()
    for placement in range(1, placements):
        repeats.start(placement)
        repeats.run(2)
    repeats.conclude()
    return min(times[1:])


def _bounded(kernel: Kernel, number: int, outputs: Sequence[torch.Tensor]) -> _Call:
    output, *others = outputs
    if kernel.tidy:
        kernel.tidy(output)
    comparisons = [reference.compare(other) for reference, other in zip(kernel.references[1:], others)]
    scrub(*others)
    return _Call(number, output, comparisons)
