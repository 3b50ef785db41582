"""The rest of a transformer: norms, softmax, GELU, embeddings, long sums and a convolution."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as functional

from ..cases import Case
from ..checks import Reference, to_host
from ..checks.repeats import verify
from ..checks.tiles import tiled
from ..checks.verifier import Verifier
from ..checks.workload import Kernel, Workload
from ..device import DTYPES, Device
from ..formats import FORMATS
from ..inputs import Inputs
from ..measurement import Measurement
from ..specs.layers import CONVOLUTION

_EPSILON = 1e-5
_VOCABULARY = 61
# What a long sum or an approximate exponential loses in fp32.
_FP32_ERROR = 16 * FORMATS["fp32"].eps
_WEIGHT_ROUNDINGS = 3
_FORWARD_SHARE = 1 / 3


class _Layer(NamedTuple):
    """One sequence through a layer: torch's own function, and its formula for the reference."""

    function: Callable[..., torch.Tensor]
    formula: Callable[..., torch.Tensor]
    sequence: torch.Tensor
    weights: dict[str, torch.Tensor]
    # Nominal, of the forward pass, for each element of the sequence.
    flops: float
    # The size of the terms that an output is made of.
    least_scale: float = 1.0
    # It only moves values, or adds small integers, so there is no rounding to allow for.
    exact: bool = False
    backward: bool = True


def run(case: Case, device: Device, seed: int) -> Measurement:
    workload, verifier = _Layers(case, device, seed), Verifier(case, device)
    return verifier.measurement(verify(workload, verifier, calls=3), workload.flops)


class _Layers(Workload):
    """A layer on a batch that repeats one sequence."""

    def __init__(self, case: Case, device: Device, seed: int) -> None:
        self._case, self._device, self._batch = case, device, case.shape["batch"]
        # cuDNN and MIOpen choose among algorithms, some of which use atomics.
        self.may_reorder = case.variant == CONVOLUTION
        inputs = Inputs(seed, case.key, DTYPES[case.dtype])
        self._layer = layer = _LAYERS[case.variant](inputs, case.shape)
        self._share = _FORWARD_SHARE if layer.backward else 1
        self.flops = layer.flops * self._batch * layer.sequence.numel() / self._share

        arguments = [layer.sequence, *layer.weights.values()]
        exact = [to_host(each).requires_grad_() if each.is_floating_point() else each for each in arguments]
        output = layer.formula(*exact)
        shape = output.shape
        self._upstream = (
            inputs.integers(*shape, lowest=-1, highest=1) if layer.exact else inputs.normal(*shape)
        )
        expected = [output.detach(), *self._gradients(output, to_host(self._upstream), exact)]
        names = ["output", *["grad_input"] * layer.sequence.is_floating_point()]
        self._references = [
            self._reference(name, values, by_row=True) for name, values in zip(names, expected)
        ]
        # A weight's gradient is a sum over the whole batch.
        self._references += (
            self._reference(f"grad_{name}", values * self._batch, by_row=False)
            for name, values in zip(layer.weights, expected[len(names) :])
        )

    def kernel(self, placement: int) -> Kernel:
        layer, device = self._layer, self._device
        sequences, upstream = (
            tiled(device.put(each), (self._batch, *each.shape[1:]))
            for each in (layer.sequence, self._upstream)
        )
        arguments = [sequences, *map(device.put, layer.weights.values())]
        for argument in arguments:
            argument.requires_grad_(layer.backward and argument.is_floating_point())

        def call() -> list[torch.Tensor]:
            output = layer.function(*arguments)
            return [output.detach(), *self._gradients(output, upstream, arguments)]

        device.poison(tuple(upstream.shape), upstream.dtype, count=2)
        return Kernel(call, self._references, self.flops, self._share)

    def _gradients(
        self, output: torch.Tensor, upstream: torch.Tensor, arguments: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        if not self._layer.backward:
            return ()
        return torch.autograd.grad(
            (output * upstream).sum(), [each for each in arguments if each.requires_grad]
        )

    def _reference(self, name: str, values: torch.Tensor, *, by_row: bool) -> Reference:
        layer, gpu = self._layer, self._device.is_gpu
        if layer.exact:
            return Reference(name, values, eps=FORMATS["fp64"].eps, plain_error=0, gpu=False)
        eps = FORMATS[self._case.dtype].eps
        if self._case.variant == CONVOLUTION:
            # cuDNN uses TF32 unless it is told not to.
            eps = max(self._device.eps(self._case.dtype, gradient=True), FORMATS["tf32"].eps * gpu)
        # A CPU adds up a weight's gradient in the weight's own dtype.
        plain_error = _FP32_ERROR + (0 if by_row else _WEIGHT_ROUNDINGS * eps)
        return Reference(
            name,
            values,
            eps=eps,
            plain_error=plain_error,
            gpu=gpu,
            least_scale=layer.least_scale,
            by_row=by_row,
        )


def _rows(inputs: Inputs, shape: dict[str, int], scale: float = 1.0) -> torch.Tensor:
    return inputs.normal(1, shape["tokens"], shape["width"], scale=scale)


def _normalised(x: torch.Tensor) -> torch.Tensor:
    return x / ((x * x).mean(-1, keepdim=True) + _EPSILON).sqrt()


def _layer_norm(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    return _Layer(
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, _EPSILON),
        lambda x, weight, bias: _normalised(x - x.mean(-1, keepdim=True)) * weight + bias,
        _rows(inputs, shape),
        {"weight": inputs.normal(shape["width"]), "bias": inputs.normal(shape["width"])},
        flops=8,
    )


def _rms_norm(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    def function(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if hasattr(functional, "rms_norm"):
            return functional.rms_norm(x, list(weight.shape), weight, _EPSILON)
        # Before torch 2.4, models write it out.
        return _normalised(x.float()).to(x.dtype) * weight

    weights = {"weight": inputs.normal(shape["width"])}
    return _Layer(function, lambda x, weight: _normalised(x) * weight, _rows(inputs, shape), weights, flops=4)


def _softmax(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    return _Layer(
        lambda x: functional.softmax(x, -1),
        lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        _rows(inputs, shape, scale=4),
        {},
        flops=5,
        least_scale=0.5,
    )


def _gelu(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    return _Layer(
        functional.gelu,
        lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
        _rows(inputs, shape, scale=2),
        {},
        flops=8,
    )


def _embedding(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    """Its backward pass scatters. A token comes at most twice a sequence, so the sums stay exact in bf16."""
    tokens = inputs.shuffled(2 * _VOCABULARY)[torch.arange(shape["tokens"]) % (2 * _VOCABULARY)] % _VOCABULARY
    return _Layer(
        functional.embedding,
        lambda tokens, table: table[tokens],
        tokens[None],
        {"table": inputs.normal(_VOCABULARY, shape["width"])},
        flops=shape["width"],
        exact=True,
    )


def _reduction(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    width = shape["width"]
    # Brings a mean to the size of a sum, so that one bound fits both.
    scale = 2.0 ** math.floor(math.log2(width))
    return _Layer(
        lambda x: torch.stack([x.sum(-1).float(), x.mean(-1).float() * scale], -1).to(x.dtype),
        lambda x: torch.stack([x.cumsum(-1)[..., -1], x.cumsum(-1)[..., -1] / width * scale], -1),
        # Whole eighths, whose sums are exact in fp32 in any order.
        _rows(inputs, shape, scale=32).float().round().div(8).to(inputs.dtype),
        {},
        flops=2,
        least_scale=4 * math.sqrt(width),
        backward=False,
    )


def _convolution(inputs: Inputs, shape: dict[str, int]) -> _Layer:
    """With a stride, which rules out the algorithms that give up precision for speed."""
    channels, size = shape["channels"], shape["size"]

    def formula(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        patches = functional.unfold(x, 3, stride=2)
        return (weight.flatten(1) @ patches).reshape(1, channels, (size - 1) // 2, -1)

    return _Layer(
        lambda x, weight: functional.conv2d(x, weight, stride=2),
        formula,
        inputs.normal(1, channels, size, size),
        {"weight": inputs.normal(channels, channels, 3, 3, scale=(9 * channels) ** -0.5)},
        flops=2 * 9 * channels / 4,
    )


_LAYERS = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
    "gelu": _gelu,
    "embedding": _embedding,
    "reduction": _reduction,
    CONVOLUTION: _convolution,
}
