"""Operands for matrix products, in float64 on the host, with values that their format holds exactly."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..formats import Format
from ..inputs import Inputs


class Operands(NamedTuple):
    """A band of the left operand's rows and one of the right's columns, which the device repeats."""

    left: torch.Tensor
    right: torch.Tensor
    bias: torch.Tensor | None = None

    def product(self, *, on_suspect: bool) -> torch.Tensor:
        """Where the host is the device under test, a fault in its product must not cancel itself."""
        left, right, bias = self
        if on_suspect:
            step = max(1, (1 << 17) // (left.numel() // left.shape[-1] * right.shape[-1]))
            terms = zip(left.unsqueeze(-1).split(step, -2), right.unsqueeze(-3).split(step, -2))
            values = sum(((a * b).sum(-2) for a, b in terms), torch.zeros((), dtype=torch.float64))
        else:
            values = left @ right
        return values if bias is None else values + bias


def integer_sums(inputs: Inputs, format: Format, rows: int, k: int, columns: int, *, bias: bool) -> Operands:
    """Dense integers whose sums are exact in any order, and odd, since a zero's sign depends on the order."""
    largest = format.largest_integer(k)
    left, right = (
        inputs.odd_integers(rows, k, largest=largest),
        inputs.odd_integers(k, columns, largest=largest),
    )
    if (k + bias) % 2 == 0:
        left[:, 0] = 2 * left[:, 0].sign()
    return Operands(left, right, inputs.odd_integers(columns, largest=largest) if bias else None)


def one_term(
    inputs: Inputs, format: Format, rows: int, k: int, columns: int, *, whole_range: bool, signed: bool
) -> tuple[Operands, torch.Tensor]:
    """Values that use every bit, times a scaled permutation, and their product.

    The left operand holds only some of its k columns, to be repeated like its rows. A row has one exponent,
    because some matrix units align a sum to its largest operand even where the other factor is zero.
    """
    lowest, highest = low, high = format.exponents
    if not whole_range:
        low = int(inputs.integers(lowest=lowest, highest=highest))
        high = min(highest, low + (highest - lowest) // 8)
    width = min(k, 127)
    exponents = low + inputs.shuffled(max(rows, high - low + 1))[:rows, None] % (high - low + 1)
    values = inputs.significands(rows, width, digits=format.digits, signed=signed)
    if format.operands == "float32":
        # A library that rounds these to fewer bits must not carry the largest into infinity.
        values[values.abs() > 1.99] = 1.5
    values *= powers_of_two(exponents)

    least, most = format.output_exponents
    # Two factors with several bits each may carry into the next exponent.
    least, most = max(lowest, least - low), min(highest, most - high - (format.factor_digits > 1))
    factors = inputs.significands(columns, digits=format.factor_digits, signed=signed)
    factors *= powers_of_two(least + inputs.indices(columns, below=most - least + 1))
    picks = inputs.shuffled(k)[torch.arange(columns) % k]
    permutation = torch.zeros(k, columns, dtype=torch.float64)
    permutation[picks, torch.arange(columns)] = factors
    return Operands(values, permutation), values[:, picks % width] * factors


def spread_out(inputs: Inputs, operands: Operands, spread: int) -> tuple[Operands, torch.Tensor]:
    """Rows, columns and terms scaled by powers of two, and how much that scales each element of the product.

    No rounding changes, so errors stay comparable while the exponents differ widely.
    """
    left, right, bias = operands

    def scales(count: int) -> torch.Tensor:
        return powers_of_two(inputs.indices(count, below=2 * spread + 1) - spread)

    rows, terms, columns = scales(left.shape[-2])[:, None], scales(left.shape[-1]), scales(right.shape[-1])
    if bias is not None:
        # All rows share the bias.
        rows, bias = torch.ones_like(rows), bias * columns
    return Operands(left * rows * terms, right * columns / terms[:, None], bias), rows * columns


def cancelling(inputs: Inputs, format: Format, rows: int, k: int, columns: int) -> Operands:
    """Every term comes twice with opposite signs, so that nothing but rounding errors is left of a sum."""
    half = max(k // 2, 1)
    # As large as fp16 allows a partial sum to be, or what is left would be denormal.
    scale = 1 if format.is_8_bit else 64 / half**0.25
    left, right = inputs.normal(rows, half, scale=scale), inputs.normal(half, columns, scale=scale)
    order = inputs.shuffled(half)
    left = torch.cat([left, left[:, order], torch.zeros_like(left[:, :1])], 1)
    right = torch.cat([right, -right[order], right[:1]])
    return Operands(left[:, :k], right[:k])


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Built from their bits, since `pow` need not be exact."""
    return ((exponents + 1023) << 52).view(torch.float64)
