"""The spec of the `layers` probe: norms, softmax, GELU, embedding, reductions and convolution."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from ..probe_spec import (
    COMPILE_TIMEOUT_FACTOR,
    DTYPE_NAMES,
    Case,
    ProbeSpec,
    Variations,
)
from ..reproducers import FP32_EPS, Body, Failure, templates

CONVOLUTION = "convolution"
LAYERS = ("layer_norm", "rms_norm", "softmax", "gelu", "embedding", "reduction", CONVOLUTION)


def _cases(small: bool) -> Iterator[Case]:
    # A batch repeats one sequence. The width is no power of two, so that kernels meet their ragged ends.
    rows = {"batch": 3, "tokens": 8, "width": 200} if small else {"batch": 10, "tokens": 32, "width": 2056}
    shapes = {
        "reduction": {"batch": 3, "tokens": 2, "width": 8200 if small else 500_000},
        CONVOLUTION: {"batch": 3, "channels": 4, "size": 9}
        if small
        else {"batch": 8, "channels": 64, "size": 33},
    }
    for dtype in DTYPE_NAMES:
        for layer in LAYERS:
            # The first time, MIOpen compiles and tries every kernel that it has for a convolution.
            slowness = COMPILE_TIMEOUT_FACTOR if layer == CONVOLUTION else 1
            yield Case("layers", layer, dtype, shapes.get(layer, rows), timeout_factor=slowness)


class _Layer(NamedTuple):
    """The code that a reproducer needs for one layer."""

    names: str
    operands: str
    function: str
    formula: str


_NORMALISED = "{0} / ({0}.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight"
_ROWS = "draw(1, TOKENS, WIDTH{})"
_LAYER_CODE = {
    "layer_norm": _Layer(
        "x, weight, bias",
        f"{_ROWS.format('')}, draw(WIDTH), draw(WIDTH)",
        "torch.nn.functional.layer_norm(x, [WIDTH], weight, bias, 1e-5)",
        f"{_NORMALISED.format('(x - x.mean(-1, keepdim=True))')} + bias",
    ),
    "rms_norm": _Layer(
        "x, weight",
        f"{_ROWS.format('')}, draw(WIDTH)",
        "torch.rms_norm(x, [WIDTH], weight, 1e-5) if hasattr(torch, 'rms_norm') else formula(x, weight)",
        _NORMALISED.format("x"),
    ),
    "softmax": _Layer(
        "x", _ROWS.format(", scale=4"), "x.softmax(-1)", "x.exp() / x.exp().sum(-1, keepdim=True)"
    ),
    "gelu": _Layer(
        "x", _ROWS.format(", scale=2"), "torch.nn.functional.gelu(x)", "x * (1 + (x / 2**0.5).erf()) / 2"
    ),
    "embedding": _Layer(
        "tokens, table",
        "torch.randperm(122)[torch.arange(TOKENS) % 122][None] % 61, draw(61, WIDTH)",
        "torch.nn.functional.embedding(tokens, table)",
        "table[tokens]",
    ),
    "reduction": _Layer(
        "x",
        f"{_ROWS.format(', scale=32')}.float().round().div(8).to(DTYPE)",
        "torch.stack([x.sum(-1).float(), x.mean(-1).float() * WIDTH], -1)",
        "torch.stack([x.cumsum(-1)[..., -1]] * 2, -1)",
    ),
    CONVOLUTION: _Layer(
        "x, weight",
        "draw(1, CHANNELS, SIZE, SIZE), draw(CHANNELS, CHANNELS, 3, 3, scale=(9 * CHANNELS) ** -0.5)",
        "torch.nn.functional.conv2d(x, weight, stride=2)",
        "(weight.flatten(1) @ torch.nn.functional.unfold(x, 3, stride=2)).unflatten(2, [SIZE // 2] * 2)",
    ),
}


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    exact = case.variant == "embedding"
    blanks = {
        **_LAYER_CODE[case.variant]._asdict(),
        "upstream": "(torch.randint(3, values[:1].shape) - 1).to(DTYPE)"
        if exact
        else "draw(*values[:1].shape)",
        "first": "run()[0]",
        "moved": "run()[0].roll(1, 0)",
    }
    bound = 8 * (failure.gradient_eps + 16 * FP32_EPS)
    body = failure.bounded(templates("layers"), case.shape, blanks, bound, case.key)
    least_scales = {"softmax": 0.5, "reduction": 4 * math.sqrt(case.shape.get("width", 1))}
    body.constants["LEAST_SCALE"] = round(float(least_scales.get(case.variant, 1)), 1)
    return Body(body.templates, body.constants, body.blanks, 0.0, body.inputs) if exact else body


SPEC = ProbeSpec(
    name="layers",
    level="quick",
    cases=_cases,
    order=40,
    varies=Variations(dtypes=DTYPE_NAMES, sizes=("batch", "tokens")),
    reproducer=_reproducer,
    reproduces_causes=("dnn_error",),
)
