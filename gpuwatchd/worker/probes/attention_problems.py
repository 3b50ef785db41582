"""The operands and masks of each attention pattern, and what the plain formula makes of them."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache

import torch

from ..checks import Reference, relative_error, scrub, to_host
from ..device import DTYPES, Device
from ..inputs import Inputs
from ..specs.attention import CAUSAL_PATTERNS, MASKED_DECODE, NEGATIVE_SCORES, PADDED_PATTERNS

_TENSORS = ("output", "grad_query", "grad_key", "grad_value")
# The size of a row's terms. With two tokens and a sharp softmax, its gradients all but cancel.
_LEAST_SCALES = (1.0, 2.0, 4.0, 2.0)
# A scale beside which no finite error counts.
_ONLY_FINITE = 1e12
# Fused kernels approximate the exponential, to some 20 units in the last place of fp32.
_EXPONENTIAL_EPS = 20 * 2.0**-23
# A half-precision output is off by two roundings, and needs less room than a gradient's cancelling terms.
_HALF_TIGHTNESS = 2
# Below -88.7, the exponential of its opposite overflows fp32.
_NEGATIVE_SCORE = -120


class Problem:
    """Attention inputs with their references: a few sequences that the batch repeats, for all backends."""

    def __init__(
        self, pattern: str, dtype: str, shape: dict[str, int], masked: bool, device: Device, seed: int
    ) -> None:
        self._pattern, self._dtype, self._device = pattern, dtype, device
        distinct = max(count for count in (1, 2, 5) if count <= shape["batch"])
        self.allowed = _allowed_keys(pattern, shape, distinct) | (not masked)
        inputs = Inputs(seed, f"attention/{pattern}-{dtype}", DTYPES[dtype])
        size = (distinct, shape["heads"], shape["tokens"], shape["head_size"])
        # Larger queries sharpen the softmax, so that late rows are not averages close to zero.
        query, key, value = inputs.normal(*size, scale=2), inputs.normal(*size), inputs.normal(*size)
        upstream = inputs.normal(*size)
        if pattern == MASKED_DECODE:
            query, upstream, self.allowed = query[:, :, -1:], upstream[:, :, -1:], self.allowed[:, :, -1:]
            key, value = key[:, :1].expand(size), value[:, :1].expand(size)
        elif pattern == NEGATIVE_SCORES:
            # They share only the first channel, so all scores are equal and no rounding can favour a key.
            query[..., 1::2], key[..., 2::2] = 0, 0
            query[..., 0], key[..., 0] = 1, _NEGATIVE_SCORE * math.sqrt(size[-1])
        self.empty_rows = ~self.allowed.any(-1, keepdim=True)
        self.operands = [query, key, value]
        self.upstream = upstream.masked_fill(self.empty_rows, 0)
        self._expected = _plain_attention(self.allowed, *map(to_host, [*self.operands, self.upstream]))
        # A gradient there is the small difference of huge terms.
        only_finite = (_LEAST_SCALES[0], *[_ONLY_FINITE] * 3)
        self._least_scales = only_finite if pattern == NEGATIVE_SCORES else _LEAST_SCALES

    def references(self, *, fused: bool) -> list[Reference]:
        """A fused kernel keeps its scores in fp32, so it may not lose what the plain formula does in half."""
        is_half = self._dtype != "fp32"
        errors = [0.0] * len(_TENSORS) if fused and is_half else self._plain_errors
        return [
            Reference(
                name,
                values,
                eps=max(self._device.eps(self._dtype, gradient=name != "output"), _EXPONENTIAL_EPS),
                plain_error=error,
                gpu=self._device.is_gpu,
                least_scale=least,
                by_row=True,
                tightness=_HALF_TIGHTNESS if is_half and name == "output" else 1,
            )
            for name, values, error, least in zip(_TENSORS, self._expected, errors, self._least_scales)
        ]

    @cached_property
    def _plain_errors(self) -> list[float]:
        plain = _plain_attention(*map(self._device.put, [self.allowed, *self.operands, self.upstream]))
        errors = [
            relative_error(on_device, values, least, by_row=True)
            for on_device, values, least in zip(plain, self._expected, self._least_scales)
        ]
        scrub(*plain)
        return errors


@lru_cache(maxsize=32)
def problem_of(
    pattern: str, dtype: str, shape: tuple[tuple[str, int], ...], masked: bool, device: Device, seed: int
) -> Problem:
    return Problem(pattern, dtype, dict(shape), masked, device, seed)


def _allowed_keys(pattern: str, shape: dict[str, int], sequences: int) -> torch.Tensor:
    tokens = shape["tokens"]
    position = torch.arange(tokens)
    distance = position[:, None] - position[None, :]
    allowed = torch.ones(sequences, 1, tokens, tokens, dtype=torch.bool)
    if pattern in CAUSAL_PATTERNS:
        allowed &= distance >= 0
    if "window" in shape:
        allowed &= distance.abs() <= shape["window"]
    if pattern in PADDED_PATTERNS:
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
