"""The number formats of matrix products. Reproducers are written from this too, so it needs no torch."""

from __future__ import annotations

import math
from typing import NamedTuple


class Format(NamedTuple):
    """A number format, and the limits within which a product in it is exact."""

    # The names of torch's dtypes.
    operands: str
    output: str
    eps: float
    # An operand's significant bits, and its lowest and highest exponent without denormals.
    digits: int
    exponents: tuple[int, int]
    # How many bits a second factor may have before the output cannot hold the product, and its exponents.
    factor_digits: int
    output_exponents: tuple[int, int]
    # The largest sum of |a||b| over integers that is exact in any order. For fp32 that includes under TF32.
    exact_sum: int
    # Rows, columns and terms of dense operands are each scaled by up to 2 to this power, or down.
    spread: int

    def largest_integer(self, terms: int) -> int:
        """The largest operand whose sums stay exact, with a bias and one doubled term."""
        return min(int(math.sqrt(self.exact_sum / (terms + 2))), (1 << self.digits) - 1)

    @property
    def is_8_bit(self) -> bool:
        return self.operands.startswith(("int8", "float8"))


_SINGLE = (-126, 127)
_DOUBLE = (-1022, 1023)
_HALF = (-14, 15)

FORMATS = {
    "fp32": Format("float32", "float32", 2.0**-23, 24, _SINGLE, 1, _SINGLE, 2048, 30),
    "fp16": Format("float16", "float16", 2.0**-10, 11, _HALF, 1, _HALF, 2048, 2),
    "bf16": Format("bfloat16", "bfloat16", 2.0**-7, 8, _SINGLE, 1, _SINGLE, 256, 30),
    # Some GPUs make TF32 from a sum of bf16 parts, of which the lower must not become denormal.
    "tf32": Format("float32", "float32", 2.0**-10, 11, (-110, 127), 1, (-110, 127), 1 << 21, 30),
    "fp64": Format("float64", "float64", 2.0**-52, 53, _DOUBLE, 1, _DOUBLE, 1 << 52, 300),
    "int8": Format("int8", "int32", 2.0**-52, 7, (6, 6), 7, (0, 30), 1 << 30, 0),
    # What e4m3's two variants have in common.
    "fp8": Format("float8_e4m3fn", "bfloat16", 2.0**-7, 4, (-6, 7), 4, _SINGLE, 256, 2),
}

# For `sharp_scores`: what scales the queries, and by how many eps two outputs below 2 may then differ.
SHARP_SCORES_FACTOR = 64
SHARP_SCORES_ROUNDINGS = 8
