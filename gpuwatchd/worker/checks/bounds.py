"""Comparing a device's output with a float64 reference on the host, within a bound."""

from __future__ import annotations

import copy
import math
from typing import Any, Sequence

import torch

from ..measurement import BOUND, Comparison
from .differences import Difference, locate
from .tiles import extremes, rolled, unravelled

_SAFETY_FACTOR = 8
# Fused GPU kernels are legitimately less precise than a bound tuned on a CPU allows.
_GPU_TOLERATED_FRACTION = 0.01
# The plain formula runs on the suspect device, whose fault must not widen the bound.
_MAX_PLAIN_ERROR_IN_EPS = 64
_MAX_PLAIN_ERROR_FRACTION = 0.02


class Reference:
    """The expected value of one tensor. An output may tile it, and end within a tile in its first dimension.

    The bound is a share of the largest value: of each row's with `by_row`, and otherwise of the tensor's.

    plain_error  what the plain formula loses, as such a share; with `from_host`, not on the suspect device
    least_scale  the size of the terms that the values are made of, for rows whose terms happen to cancel
    tightness    divides the bound. On a GPU, an error within the undivided one is only imprecise
    units        powers of two by which the output is larger than `values`
    """

    def __init__(
        self,
        name: str,
        values: torch.Tensor,
        *,
        eps: float,
        plain_error: float,
        gpu: bool,
        least_scale: float = 0.0,
        from_host: bool = False,
        by_row: bool = False,
        tightness: float = 1,
        units: torch.Tensor | None = None,
    ) -> None:
        self.name = name
        self.shape = tuple(values.shape)
        self._values = values
        self._units = units
        self._scales = _scales(values, least_scale, by_row)
        believable = min(math.inf if from_host else _MAX_PLAIN_ERROR_IN_EPS * eps, _MAX_PLAIN_ERROR_FRACTION)
        loose = _SAFETY_FACTOR * (min(plain_error, believable) + eps)
        # As a share of a row, or of the tensor.
        self.bound = loose / tightness
        self._wrong_above = max(loose, _GPU_TOLERATED_FRACTION) if gpu else self.bound

    @property
    def expected(self) -> torch.Tensor:
        return self._values if self._units is None else self._values * self._units

    def compare(self, output: torch.Tensor) -> Comparison:
        output = output.detach()
        errors = [self._errors(extreme) for extreme in extremes(output, self.shape)]
        share = max(largest(each / self._scales) for each in errors)
        mismatch = self._mismatch(output) if share > self._wrong_above else None
        bound = self.bound * largest(self._scales)
        return Comparison(self.name, max(map(largest, errors)), bound, mismatch, share / self.bound)

    def locate_beyond(self, output: torch.Tensor, share: float) -> Difference | None:
        """The elements whose error is over this share of their row."""
        return locate(
            output,
            [self.expected, share * self._sizes],
            lambda part, expected, limit: ~((part.double() - expected).abs() <= limit),
        )

    def distance_from_halfway(self, found: Difference) -> float:
        """How far a true value lies from the middle of its two readings, at most, as a share of its row."""
        indices = torch.tensor([unravelled(place, found.shape) for place in found.places.tolist()])
        index = tuple((indices % torch.tensor(self.shape)).t())
        halfway = (found.actual.double() + found.expected.double()) / 2
        return largest((halfway - self.expected[index]) / self._sizes[index])

    def rolled(self, shifts: Sequence[int]) -> Reference:
        moved = copy.copy(self)
        moved._values, moved._scales = rolled(self._values, shifts), rolled(self._scales, shifts)
        moved._units = None if self._units is None else rolled(self._units, shifts)
        return moved

    @property
    def _sizes(self) -> torch.Tensor:
        """What each element's bound is a share of."""
        return (self._scales if self._units is None else self._scales * self._units).expand(self.shape)

    def _errors(self, tile: torch.Tensor) -> torch.Tensor:
        """The worst of each row."""
        actual = to_host(tile) if self._units is None else to_host(tile) / self._units
        return (actual - self._values).abs_().amax(-1, keepdim=True)

    def _mismatch(self, output: torch.Tensor) -> dict[str, Any]:
        found = self.locate_beyond(output, self._wrong_above)
        if found:
            return found.mismatch(self.name, BOUND)
        # The reduction saw a value that a second reading does not, which is a fault in itself.
        return {"tensor": self.name, "index": [], "expected": "a stable value", "actual": "a changing one"}


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().double()


def largest(values: torch.Tensor) -> float:
    magnitude: float = values.abs().max().item()
    return math.inf if math.isnan(magnitude) else magnitude


def relative_error(
    output: torch.Tensor, expected: torch.Tensor, least_scale: float = 0.0, *, by_row: bool = False
) -> float:
    """The worst error, as a `Reference` with these arguments measures it."""
    return largest((to_host(output) - expected) / _scales(expected, least_scale, by_row))


def _scales(values: torch.Tensor, least_scale: float, by_row: bool) -> torch.Tensor:
    """One for each row, and never zero."""
    rows = values.abs().amax(-1, keepdim=True).clamp(min=max(least_scale, 1e-300))
    return rows if by_row else rows.max().expand(rows.shape)
