"""What a probe hands over to be checked."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch

from .bounds import Reference
from .verifier import Verifier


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
    """The base class for the work that a case runs at one shape, which `verify` times and checks."""

    # Whether it is built on library calls whose order of summation cannot be put to the test.
    may_reorder = False
    has_order_free_operands = False
    # Whether each output is a sum rounded only at the end, so that the formula shows which lie near a tie.
    rounds_once = False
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
