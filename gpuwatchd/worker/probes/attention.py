"""scaled_dot_product_attention, forward and backward: against itself, and against the plain formula."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Sequence

import torch

from ..capacity import budget_bytes
from ..cases import Case
from ..checks.repeats import verify
from ..checks.tiles import rolled, tiled
from ..checks.verifier import Verifier
from ..checks.workload import Kernel
from ..device import DTYPES, Device
from ..errors import UnsupportedError
from ..formats import FORMATS, SHARP_SCORES_FACTOR, SHARP_SCORES_ROUNDINGS
from ..inputs import Inputs
from ..measurement import EQUAL_TERMS, SHARP_SCORES, Measurement
from ..specs.attention import EMPTY_ROWS, MASKED_DECODE, MASKED_NON_CONTIGUOUS
from ..throughput import Rung, measure_throughput
from .attention_backends import chosen_backend, declined, only_backend
from .attention_problems import problem_of

_SIZES = ("batch", "heads", "tokens", "head_size")
# At two operations per multiply-add: two products forward, and five backward.
_FORWARD_FLOPS = 4
_BACKWARD_FLOPS = 10
# Beside its operands and outputs, a backward pass holds about this many tensors of their size.
_BACKWARD_TENSORS = 8
_THROUGHPUT_SECONDS = 0.04


def run(case: Case, device: Device, seed: int) -> Measurement:
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        raise UnsupportedError(
            f"torch {torch.__version__} has no scaled_dot_product_attention (added in 2.0)"
        )
    verifier = Verifier(case, device)
    attention_of = partial(_Attention, case, device, seed)
    if case.sizes_itself:
        return measure_throughput(case, verifier, attention_of, _THROUGHPUT_SECONDS)
    with only_backend(case.backend):
        attention = attention_of(case.shape)
        if attention.operand_bytes + 2 * attention.output_bytes > budget_bytes(device):
            raise UnsupportedError("this shape does not fit the memory budget beside the context")
        # Many short sequences are hundreds of placements already.
        seconds = verify(attention, verifier, placements=1 if case.variant == "many_short" else 2)
    return verifier.measurement(seconds, attention.flops, backend=attention.backend)


class _Attention(Rung):
    """A case's pattern at one shape. A throughput case is causal and forward only, and repeats one head."""

    def __init__(self, case: Case, device: Device, seed: int, shape: dict[str, int]) -> None:
        self._case, self._device = case, device
        self._pattern = "causal" if case.sizes_itself else case.variant
        self._masked = bool(case.options.get("mask", True))
        self._backward = not case.sizes_itself and self._pattern != MASKED_DECODE
        self._size = batch, heads, tokens, head_size = tuple(shape[name] for name in _SIZES)
        self._inputs = Inputs(seed, case.key, DTYPES[case.dtype])
        distinct = {**shape, "batch": 1, "heads": 1} if case.sizes_itself else shape
        self._problem_key = (self._pattern, case.dtype, tuple(distinct.items()), self._masked, device, seed)

        queries = 1 if self._pattern == MASKED_DECODE else tokens
        scores = batch * heads * queries * tokens
        counted = scores * head_size / (2 if self._pattern == "causal" else 1)
        self._forward_flops = _FORWARD_FLOPS * counted
        self.flops = self._forward_flops + _BACKWARD_FLOPS * counted * self._backward
        # First of one sequence of zeros, so that a shape which is too large costs no memory.
        lengths = (queries, tokens, tokens)
        zeros = [torch.zeros(1, heads, rows, head_size, dtype=self._inputs.dtype) for rows in lengths]
        self._ask_backend(*self._arguments(zeros, torch.ones(1, 1, queries, tokens) > 0, batch=1))
        self.output_bytes = math.prod(self._size) * torch.finfo(DTYPES[case.dtype]).bits // 8
        # The math backend also holds the scores three times over, in fp32.
        tensors = 3 + _BACKWARD_TENSORS * self._backward
        self.operand_bytes = tensors * self.output_bytes + 3 * 4 * scores * self.may_reorder

    def kernel(self, placement: int) -> Kernel:
        problem = problem_of(*self._problem_key)
        shifts = (placement, placement)
        operands, options = self._arguments(
            [rolled(each, shifts) for each in problem.operands], rolled(problem.allowed, shifts)
        )
        self._ask_backend(operands, options)
        references = problem.references(fused=not self.may_reorder)
        forward = _call(operands, options)
        tidy = self._zero_empty_rows(rolled(problem.empty_rows, shifts))
        # Gradients are only held to their bound, which a second placement would add nothing to.
        if placement or not self._backward:
            return Kernel(lambda: [forward().detach()], references[:1], self._forward_flops, 1, shifts, tidy)
        upstream = self._on_device(problem.upstream)

        def forward_and_backward() -> list[torch.Tensor]:
            output = forward()
            # Through a scalar, because passing `upstream` to autograd makes torch import sympy, slowly.
            return [output.detach(), *torch.autograd.grad((output * upstream).sum(), operands)]

        self._device.poison(tuple(upstream.shape), upstream.dtype, count=len(references))
        return Kernel(
            forward_and_backward, references, self.flops, self._forward_flops / self.flops, tidy=tidy
        )

    def check_order_free(self, verifier: Verifier, calls: int) -> None:
        """Identical heads, on operands that try each of the two products in turn."""
        problem = problem_of(*self._problem_key)
        query, key, _ = (each[:1, :1] for each in problem.operands)
        every_key = torch.ones_like(problem.allowed)
        for turn in range(calls):
            if turn % 2:
                # Large scores make far more of an operand's lowest bit than any order of summation can.
                value = self._inputs.significands(*key.shape, digits=8, signed=True)
                tiles, method = [query * SHARP_SCORES_FACTOR, key, value], SHARP_SCORES
                allowed = SHARP_SCORES_ROUNDINGS * FORMATS[self._case.dtype].eps
            else:
                # With no scores and one value for every key, the output is that value in any order.
                value = self._inputs.normal(key.shape[-1]).expand(key.shape)
                tiles, method, allowed = [torch.zeros_like(query), key, value], EQUAL_TERMS, None
            attend, expected = (
                _call(*self._arguments(tiles, every_key)),
                value[:, :, : query.shape[2]].double(),
            )
            verifier.check_alike(attend, expected, self._forward_flops, method, allowed)

    def _ask_backend(self, operands: Sequence[torch.Tensor], options: dict[str, Any]) -> None:
        self.backend = backend = chosen_backend(*operands, **options)
        # torch 2.0 ignores the switches on a CPU.
        if backend and self._case.backend not in ("default", backend):
            raise declined(str(self._case.backend))
        self.may_reorder = backend in (None, "math")
        # Merging the parts of a split sum leaves errors that only a narrow output rounds away.
        self.has_order_free_operands = not self.may_reorder and self._case.dtype != "fp32"

    def _arguments(
        self, tiles: Sequence[torch.Tensor], allowed: torch.Tensor, batch: int | None = None
    ) -> tuple[list[torch.Tensor], dict[str, Any]]:
        """The operands on the device, in the pattern's layout, and the mask as the pattern passes it."""
        operands = [self._on_device(tile, batch) for tile in tiles]
        if self._pattern == MASKED_DECODE:
            operands[1:] = (each[:, :1].contiguous().expand(each.shape) for each in operands[1:])
        elif self._pattern in ("non_contiguous", MASKED_NON_CONTIGUOUS):
            # Views into one (batch, token, 3, head, channel) tensor, as a fused projection leaves them.
            packed = torch.stack([operand.transpose(1, 2) for operand in operands], dim=2).contiguous()
            operands = [view.transpose(1, 2) for view in packed.unbind(2)]
        operands = [operand.detach().requires_grad_(self._backward) for operand in operands]
        if self._pattern == "causal":
            return operands, {"is_causal": self._masked}
        if self._pattern == "non_contiguous" or not self._masked:
            return operands, {}
        if self._pattern in (MASKED_NON_CONTIGUOUS, MASKED_DECODE):
            # As transformers writes its masks.
            dtype = operands[0].dtype
            allowed = torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
        return operands, {"attn_mask": self._on_device(allowed, batch, heads=1)}

    def _on_device(
        self, tile: torch.Tensor, batch: int | None = None, heads: int | None = None
    ) -> torch.Tensor:
        shape = (batch or self._size[0], heads or self._size[1], *tile.shape[2:])
        return tiled(self._device.put(tile.contiguous()), shape)

    def _zero_empty_rows(self, empty_rows: torch.Tensor) -> Callable[[torch.Tensor], object] | None:
        """Backends differ on what such a row holds. It need only be finite."""
        if self._pattern != EMPTY_ROWS:
            return None
        rows = self._on_device(empty_rows, heads=1)
        return lambda output: output.masked_fill_(rows & output.isfinite(), 0)


def _call(operands: Sequence[torch.Tensor], options: dict[str, Any]) -> Callable[[], torch.Tensor]:
    query, key, value = operands
    return partial(torch.nn.functional.scaled_dot_product_attention, query, key, value, **options)
