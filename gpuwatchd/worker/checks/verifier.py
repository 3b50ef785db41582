"""Keeping count of a case's calls, of how much of their work was verified, and of what was wrong."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, Sequence

import torch

from ..cases import REPEAT_SECONDS, Case
from ..device import Device
from ..measurement import Comparison, Coverage, Measurement
from .bitwise import KnownOutput, scrub
from .bounds import largest
from .differences import Difference, difference, locate
from .tiles import tiled, usual_tile

# Enough to show, 19 times in 20, a fault that strikes one call in 10,000.
_MOST_CALLS = 30_000


class Verifier:
    """The record of one case's calls: how much work was verified, and which calls were wrong."""

    def __init__(self, case: Case, device: Device) -> None:
        self.device = device
        self.coverage = Coverage()
        self._wrong_calls: set[int] = set()
        self._comparisons: list[Comparison] = []
        self._repeat_until = time.monotonic() + case.options.get(REPEAT_SECONDS, 0)

    @property
    def found_wrong(self) -> bool:
        return bool(self._wrong_calls)

    def wants_more(self) -> bool:
        """Whether the case was asked to go on repeating, in search of a rare fault."""
        return time.monotonic() < self._repeat_until and self.coverage.calls < _MOST_CALLS

    def count(self, flops: float, calls: int = 1) -> int:
        """Return the number of the last of these calls, from 0."""
        self.coverage.calls += calls
        self.coverage.flops_executed += calls * flops
        return self.coverage.calls - 1

    def note(self, call: int, comparison: Comparison) -> None:
        if not comparison.mismatch:
            self._comparisons.append(comparison)
            return
        if not self._wrong_calls:
            self._comparisons.append(replace(comparison, mismatch={**comparison.mismatch, "repeat": call}))
        self._wrong_calls.add(call)

    def note_difference(self, call: int, found: Difference, tensor: str, method: str) -> None:
        error = largest(found.actual.double() - found.expected.double())
        self.note(call, Comparison(tensor, error, 0.0, found.mismatch(tensor, method)))

    def note_compiling(self, times: Sequence[float]) -> None:
        """`times` are those of a kernel's first calls. The very first also loads or compiles it."""
        self.coverage.compile_seconds += times[0] - min(times)

    def forget_errors(self) -> None:
        """Report only those of the shape that comes next."""
        self._comparisons = [each for each in self._comparisons if each.mismatch]

    def check_exact(
        self,
        call: Callable[[], torch.Tensor],
        tile: torch.Tensor,
        flops: float,
        method: str,
        *,
        calls: int = 1,
        tidy: Callable[[torch.Tensor], object] = lambda _: None,
        tolerate: Callable[[Difference], bool] = lambda _: False,
    ) -> list[float]:
        """Time calls whose output must equal `tile`, or be copies of it, bit for bit.

        A difference that `tolerate` accepts is no failure, but leaves that call unverified.
        """
        times, known = [], None
        for _ in range(calls):
            output, seconds = self.device.timed(call)
            times.append(seconds)
            number = self.count(flops)
            with self.device.working():
                tidy(output)
                known = known or KnownOutput(_band(self.device.put(tile), output.shape))
                found = None if known.matches([output], then_scrub=True)[0] else difference(output, tile)
            tolerated = found is not None and tolerate(found)
            self.coverage.flops_verified += 0 if tolerated else flops
            if found:
                scrub(output)
                if not tolerated:
                    self.note_difference(number, found, "output", method)
            del output
        return times

    def check_alike(
        self,
        call: Callable[[], torch.Tensor],
        expected: torch.Tensor,
        flops: float,
        method: str,
        allowed: float | None = None,
    ) -> None:
        """Run a call whose tiles must equal each other, bit for bit or but for an `allowed` difference.

        A device may round them all off `expected` alike.
        """
        output, _ = self.device.timed(call)
        number, tile = self.count(flops), usual_tile(output, expected)
        if allowed is None:
            self.coverage.flops_verified += flops
            found = difference(output, tile)
        else:
            found = locate(output, [tile], lambda part, usual: ~((part - usual).abs() <= allowed))
        if found:
            self.note_difference(number, found, "output", method)
        scrub(output)

    def measurement(
        self, seconds: float, flops: float, shape: dict[str, int] | None = None, backend: str | None = None
    ) -> Measurement:
        coverage = replace(self.coverage, wrong_calls=len(self._wrong_calls))
        # An exact output has no error to measure.
        comparisons = self._comparisons or [Comparison("output", 0.0, 0.0)]
        return Measurement(seconds, flops, comparisons, shape or {}, backend, coverage=coverage)


def _band(tile: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The fewest rows that an output of `shape` repeats a whole number of times."""
    return tiled(tile, (shape[0] if shape[0] % len(tile) else len(tile), *shape[1:]))
