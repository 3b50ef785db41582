"""scaled_dot_product_attention, forward and backward, against the plain formula."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import torch

from ..cases import EMPTY_ROWS, THROUGHPUT, Case
from ..checks import Reference, scrub, to_host, worst_error
from ..device import DTYPES, Device
from ..errors import UnsupportedError
from ..inputs import Inputs
from ..measurement import Comparison, Measurement
from ..throughput import Workload, measure_throughput, require_memory
from .attention_backends import chosen_backend, declined, only_backend

_TENSORS = ("output", "grad_query", "grad_key", "grad_value")
_PADDED = ("padded", "many_short", EMPTY_ROWS)
# Two products forward and five backward, at two operations per multiply-add.
_FLOPS_PER_SCORE_AND_CHANNEL = 14
# With two tokens and a sharp softmax, the gradients of query and key all but vanish.
_LEAST_SCALE = 2.0
# Fused kernels approximate the exponential, to some 20 units in the last place of fp32.
_EXPONENTIAL_EPS = 20 * 2.0**-23
_THROUGHPUT_SECONDS = 0.04


def run(case: Case, device: Device, seed: int) -> Measurement:
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        raise UnsupportedError(
            f"torch {torch.__version__} has no scaled_dot_product_attention (added in 2.0)"
        )
    if case.variant == THROUGHPUT:
        return measure_throughput(case, device, partial(_forward, case, device, seed), _THROUGHPUT_SECONDS)
    problem = _problem(case.variant, case.dtype, tuple(case.shape.items()), _is_masked(case), device, seed)
    with only_backend(case.backend):
        # The distinct sequences alone come first, so that loading the kernel is not timed.
        warm_up, _, _ = _attend(problem, case, device, batch=problem.distinct)
        comparisons, seconds, backend = _attend(problem, case, device, batch=case.shape["batch"])
    shape = case.shape
    scores = shape["batch"] * shape["heads"] * shape["tokens"] ** 2 / (2 if case.variant == "causal" else 1)
    flops = _FLOPS_PER_SCORE_AND_CHANNEL * scores * shape["head_size"]
    return Measurement(seconds, flops, comparisons + warm_up, backend=backend)


def _forward(case: Case, device: Device, seed: int, shape: dict[str, int]) -> Workload:
    """Causal attention with no gradients, on one head of one sequence that the others repeat."""
    batch, heads, tokens, head_size = (shape[name] for name in ("batch", "heads", "tokens", "head_size"))
    head = (("batch", 1), ("heads", 1), ("tokens", tokens), ("head_size", head_size))
    problem = _problem("causal", case.dtype, head, True, device, seed)
    single = [device.put(operand) for operand in problem.operands]
    backend = chosen_backend(*single, is_causal=True)
    # The math backend also holds the scores three times over, in fp32.
    scores = 0 if backend not in (None, "math") else 3 * 4 * tokens
    require_memory(batch * heads * tokens * (4 * head_size * single[0].element_size() + scores))
    query, key, value = operands = [operand.repeat(batch, heads, 1, 1) for operand in single]
    call = partial(torch.nn.functional.scaled_dot_product_attention, query, key, value, is_causal=True)
    flops = 2.0 * batch * heads * tokens**2 * head_size
    return Workload(call, flops, lambda: problem.references[0], chosen_backend(*operands, is_causal=True))


def _is_masked(case: Case) -> bool:
    return bool(case.options.get("mask", True))


class _Problem:
    """A few distinct sequences, which the batch repeats, and their references. All backends share it."""

    def __init__(
        self, pattern: str, dtype: str, shape: dict[str, int], masked: bool, device: Device, seed: int
    ) -> None:
        self.distinct = distinct = max(count for count in (1, 2, 5) if count <= shape["batch"])
        self.allowed = _allowed_keys(pattern, shape, distinct) | (not masked)
        self.empty_rows = ~self.allowed.any(-1, keepdim=True)
        inputs = Inputs(seed, f"attention/{pattern}-{dtype}", DTYPES[dtype])
        size = (distinct, shape["heads"], shape["tokens"], shape["head_size"])
        # Larger queries sharpen the softmax, so that late rows are not averages close to zero.
        self.operands = [inputs.normal(*size, scale=2), inputs.normal(*size), inputs.normal(*size)]
        self.upstream = inputs.normal(*size).masked_fill(self.empty_rows, 0)

        tensors = [*self.operands, self.upstream]
        expected = _plain_attention(self.allowed, *map(to_host, tensors))
        plain = _plain_attention(device.put(self.allowed), *map(device.put, tensors))
        self.references = [
            Reference(
                name,
                values,
                eps=max(device.eps(dtype, gradient=name != "output"), _EXPONENTIAL_EPS),
                plain_error=worst_error(on_device, values),
                gpu=device.is_gpu,
                least_scale=_LEAST_SCALE,
            )
            for name, values, on_device in zip(_TENSORS, expected, plain)
        ]
        scrub(*plain)


@lru_cache(maxsize=32)
def _problem(
    pattern: str, dtype: str, shape: tuple[tuple[str, int], ...], masked: bool, device: Device, seed: int
) -> _Problem:
    return _Problem(pattern, dtype, dict(shape), masked, device, seed)


def _allowed_keys(pattern: str, shape: dict[str, int], sequences: int) -> torch.Tensor:
    tokens = shape["tokens"]
    position = torch.arange(tokens)
    distance = position[:, None] - position[None, :]
    allowed = torch.ones(sequences, 1, tokens, tokens, dtype=torch.bool)
    if pattern == "causal":
        allowed &= distance >= 0
    if "window" in shape:
        allowed &= distance.abs() <= shape["window"]
    if pattern in _PADDED:
        # At least two keys: with one, the true gradient is zero, and only a fused kernel's rounding is left.
        lengths = torch.linspace(max(tokens // 3, 2), tokens, sequences).long()
        allowed &= position < lengths.view(-1, 1, 1, 1)
    return allowed


def _plain_attention(
    allowed: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, upstream: torch.Tensor
) -> list[torch.Tensor]:
    """The output and the three gradients, without softmax or autograd. A row that sees no key is zero."""
    empty_rows = ~allowed.any(-1, keepdim=True)
    scale = query.shape[-1] ** -0.5
    scores = (query @ key.transpose(-1, -2) * scale).masked_fill(~(allowed | empty_rows), -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    weights = (weights / weights.sum(-1, keepdim=True)).masked_fill(empty_rows, 0)
    grad_weights = upstream @ value.transpose(-1, -2)
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * scale
    return [
        weights @ value,
        grad_scores @ key,
        grad_scores.transpose(-1, -2) @ query,
        weights.transpose(-1, -2) @ upstream,
    ]


def _attend(
    problem: _Problem, case: Case, device: Device, batch: int
) -> tuple[list[Comparison], float, str | None]:
    def tiled(tensor: torch.Tensor) -> torch.Tensor:
        return device.put(tensor).repeat(math.ceil(batch / problem.distinct), 1, 1, 1)[:batch]

    operands = [tiled(operand) for operand in problem.operands]
    options: dict[str, Any] = {}
    if case.variant == "causal":
        options["is_causal"] = _is_masked(case)
    elif case.variant == "non_contiguous":
        # Views into one (batch, token, 3, head, channel) tensor, as a fused projection leaves them.
        packed = torch.stack([operand.transpose(1, 2) for operand in operands], dim=2).contiguous()
        operands = [view.transpose(1, 2) for view in packed.unbind(2)]
    elif _is_masked(case):
        options["attn_mask"] = tiled(problem.allowed)
    query, key, value = (operand.detach().requires_grad_() for operand in operands)
    upstream = tiled(problem.upstream)

    backend = chosen_backend(query, key, value, **options)
    # torch 2.0 ignores the switches on a CPU.
    if backend and case.backend not in ("default", backend):
        raise declined(str(case.backend))

    def forward_and_backward() -> list[torch.Tensor]:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
        # Through a scalar, because passing `upstream` to autograd makes torch import sympy, which is slow.
        return [output.detach(), *torch.autograd.grad((output * upstream).sum(), (query, key, value))]

    device.poison(tuple(query.shape), query.dtype, count=len(_TENSORS))
    results, seconds = device.timed(forward_and_backward)
    if case.variant == EMPTY_ROWS:
        # Backends differ on what such a row holds. It need only be finite.
        results[0].masked_fill_(tiled(problem.empty_rows) & results[0].isfinite(), 0)
    comparisons = [reference.compare(result) for reference, result in zip(problem.references, results)]
    scrub(*results)
    return comparisons, seconds, backend
