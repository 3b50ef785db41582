"""Repeating one operator on the host in float64, to see whether the device's output departs from it."""

from __future__ import annotations

import math
import re
from typing import Any, Callable

import torch

from .checks import largest, to_host

_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(?!.*backward)")
# Their outputs are undefined or random.
_UNPREDICTABLE = re.compile(r"empty|rand|dropout|bernoulli|uniform|normal|multinomial|resize|^set_")
_ROUNDINGS_ALLOWED = 8
# Long sums in fp32 lose more than a few roundings.
_LEAST_TOLERANCE = 1e-4


class HostReplay:
    """One operator call, repeated on the host. Make it before the call, which may overwrite its inputs."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._operator = operator
        self._name = operator.overloadpacket.__name__
        self._checkable = not (_UNPREDICTABLE.search(self._name) or getattr(operator, "is_view", False))
        self._largest_input = 0.0
        if self._checkable:
            self._args = self._widened(args)
            self._kwargs = {name: self._widened(value) for name, value in kwargs.items()}

    def contradicts(self, output: Any, eps_of: Callable[[torch.dtype], float]) -> bool:
        output = _first(output)
        if not (
            self._checkable and torch.is_tensor(output) and output.is_floating_point() and output.numel()
        ):
            return False
        actual, expected = to_host(output), self._expected()
        if expected is None or expected.shape != actual.shape:
            return bool(actual.isnan().any()) and math.isfinite(self._largest_input)
        # A mask's lowest value may round to infinity, and would drown the scale.
        ordinary = expected.abs() < torch.finfo(output.dtype).max / 4
        if not ordinary.any():
            return False
        tolerance = max(_ROUNDINGS_ALLOWED * eps_of(output.dtype), _LEAST_TOLERANCE)
        # An output that cancels to nearly nothing is still only as exact as its inputs.
        scale = max(largest(expected[ordinary]), min(self._largest_input, 1) / 100)
        return largest((actual - expected)[ordinary]) > tolerance * scale

    def _expected(self) -> torch.Tensor | None:
        if _FUSED_ATTENTION.match(self._name):
            names = (argument.name for argument in self._operator._schema.arguments)
            return _plain_attention({**dict(zip(names, self._args)), **self._kwargs})
        try:
            return to_host(_first(self._operator(*self._args, **self._kwargs)))
        except Exception:
            # Many of a GPU's operators have no kernel for the host.
            return None

    def _widened(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._widened(item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().to(
            "cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True
        )
        if copy.is_floating_point() and copy.numel():
            self._largest_input = max(self._largest_input, largest(copy))
        return copy


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, (list, tuple)) and output else output


def _plain_attention(arguments: dict[str, Any]) -> torch.Tensor | None:
    if arguments.get("dropout_p"):
        return None
    query = arguments["query"]
    groups = query.shape[1] // arguments["key"].shape[1]
    key, value = (arguments[name].repeat_interleave(groups, 1) for name in ("key", "value"))
    scores = query @ key.transpose(-1, -2) * (arguments.get("scale") or query.shape[-1] ** -0.5)
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    if mask is not None:
        # A row with every key masked becomes NaN here, and so is not compared.
        scores = scores.masked_fill(~mask if mask.dtype == torch.bool else mask < -1e4, -math.inf)
        scores = scores + (mask if mask.is_floating_point() else 0)
    if arguments.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    attended: torch.Tensor = weights / weights.sum(-1, keepdim=True) @ value
    return attended
