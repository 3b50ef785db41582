"""Reproducers for the quick level's cases. Each makes the check that found the failure, call after call."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpuwatchd.diagnosis.isolation.reproducer_body import Body, gradient_eps, sizes, tolerance
from gpuwatchd.diagnosis.isolation.scene import Setup
from gpuwatchd.model.results import Result
from gpuwatchd.worker.cases import (
    CAUSAL_PATTERNS,
    CONVOLUTION,
    MASKED_DECODE,
    MASKED_NON_CONTIGUOUS,
    NEGATIVE_SCORES,
    PADDED_PATTERNS,
    ladder,
)
from gpuwatchd.worker.formats import FORMATS, SHARP_SCORES_FACTOR, SHARP_SCORES_ROUNDINGS
from gpuwatchd.worker.measurement import (
    BOUND,
    EQUAL_TERMS,
    INTEGER_SUMS,
    ONE_TERM,
    REPEATS,
    ROUNDED_TERM,
    SHARP_SCORES,
)

_FP32_EPS = FORMATS["fp32"].eps
_LEAST_CALLS = 16
# A rate from a few calls may be far too high, and comparing bits is cheap.
_LEAST_BITWISE_CALLS = 200
# Enough for every exponent to meet every tile in both orders.
_ONE_TERM_DRAWS = 96
# A fault that comes this often on average is missed in fewer than 1 run in 100.
_EXPECTED_FAILURES = 5
_TRANSPOSED = "{0} = {0}.transpose(-1, -2).contiguous().transpose(-1, -2)"


@dataclass(frozen=True)
class _Failure:
    setup: Setup
    result: Result

    @property
    def method(self) -> str | None:
        return self.result.mismatch.method if self.result.mismatch else None

    @property
    def shape(self) -> dict[str, int]:
        # A throughput case that died never said which size it had reached.
        case = self.setup.case
        return case.shape or self.result.shape or ladder(case.probe, small=self.setup.gpu.vendor == "cpu")[-1]

    @property
    def calls(self) -> int:
        calls, wrong = self.result.calls, self.result.wrong_calls
        least = _LEAST_CALLS if self.method in (None, BOUND) else _LEAST_BITWISE_CALLS
        return max(least, math.ceil(_EXPECTED_FAILURES * calls / wrong) if calls and wrong else 0)

    def bounded(
        self, template: str, constants: dict[str, int], blanks: dict[str, str], bound: float, inputs: str
    ) -> Body:
        """The body of a case with a bound. `blanks` has `first` and `moved`: code that gives its output."""
        usual, same = "", '    same("the output", output, usual)'
        # The formula is far slower than a comparison of bits.
        check_every = self.calls
        limit = self.result.mismatch.tolerance if self.result.mismatch else None
        if self.method in (None, BOUND) or limit:
            # With a limit, bits may differ on a good stack too.
            same, check_every = "", 1
        elif self.method == REPEATS:
            usual = f"first, second, usual = ({blanks['first']} for _ in range(3))\n"
            usual += "usual = first if torch.equal(first, second) else usual"
        else:
            usual = (
                f"# The same data in another place, where other units compute it.\nusual = {blanks['moved']}"
            )
        if self.method == SHARP_SCORES:
            allowed = SHARP_SCORES_ROUNDINGS * FORMATS[self.setup.case.dtype].eps
            same, check_every = f'    same("the output", (output - usual).abs() <= {allowed}, True)', 0
        return Body(
            ("check_rows", *["same"] * bool(same), *template.split(), "attempts"),
            sizes({**constants, "calls": self.calls, "check_every": check_every}),
            {**blanks, "usual": usual, "same": same, "limit": f"{limit:.3g}" if limit else "TOLERANCE"},
            tolerance(bound, self.setup),
            inputs,
        )


def kernel_body(setup: Setup, result: Result) -> Body:
    bodies = {"gemm": _gemm, "attention": _attention, "cross_entropy": _cross_entropy, "layers": _layers}
    return bodies[setup.case.probe](_Failure(setup, result))


def _gemm(failure: _Failure) -> Body:
    case, gpu, shape = failure.setup.case, failure.setup.gpu, failure.shape
    band = (32 if gpu.vendor == "cpu" else 128) if case.sizes_itself else 127
    bands = {**shape, "rows": min(shape["m"], band), "columns": min(shape["n"], band)}
    if failure.method in (ONE_TERM, ROUNDED_TERM):
        body = _one_term(failure, bands)
    elif failure.method == INTEGER_SUMS or case.variant.startswith("exact"):
        body = _integer_sums(failure, bands)
    else:
        body = _dense(
            failure, bands if case.sizes_itself else {**shape, "rows": shape["m"], "columns": shape["n"]}
        )
    fnuz = "uz" if case.dtype == "fp8" and (gpu.arch or "").startswith("gfx94") else ""
    settings = [f"DTYPE = torch.{FORMATS[case.dtype].operands}{fnuz}"]
    settings += ["torch.backends.cuda.matmul.allow_tf32 = True"] * (case.dtype == "tf32")
    blanks = {**body.blanks, **_product(case.variant.rpartition("_")[2], case.dtype)}
    return Body(body.templates, body.constants, blanks, body.tolerance, case.key, tuple(settings))


def _product(layout: str, dtype: str) -> dict[str, str]:
    lines, product = [], "left @ right"
    if layout == "batched":
        lines.append(
            "left, right = left.expand(BATCH, M, K).contiguous(), right.expand(BATCH, K, N).contiguous()"
        )
    if layout == "transposed":
        lines.append(_TRANSPOSED.format("left"))
    if layout in ("transposed", "bias") or FORMATS[dtype].is_8_bit:
        lines.append(_TRANSPOSED.format("right"))
    if layout == "bias":
        lines.append("bias = repeated(bias, 1, N)[0].to(DTYPE)")
        product = "torch.addmm(bias, left, right)"
    elif dtype == "int8":
        product = "torch._int_mm(left, right)"
    elif dtype == "fp8":
        lines.append("one = torch.ones((), device=DEVICE)")
        lines.append("options = dict(scale_a=one, scale_b=one, out_dtype=torch.bfloat16)")
        lines.append("# Older releases also return the largest value.")
        product = "out[0] if isinstance(out := torch._scaled_mm(left, right, **options), tuple) else out"
    return {"layout": "\n".join(f"    {line}" for line in lines), "product": product}


def _leaves_residue(setup: Setup) -> bool:
    """RDNA's half-precision products do, from negative terms."""
    return (setup.gpu.arch or "").startswith("gfx1") and FORMATS[setup.case.dtype].output.endswith("float16")


def _integer_sums(failure: _Failure, bands: dict[str, int]) -> Body:
    case = failure.setup.case
    blanks = {
        "bias": " + bias" * case.variant.endswith("bias"),
        "residue": ".round()" * _leaves_residue(failure.setup),
    }
    constants = {**bands, "largest": FORMATS[case.dtype].largest_integer(bands["k"]), "calls": failure.calls}
    return Body(("same", "product", "integer_sums", "attempts"), sizes(constants), blanks)


def _one_term(failure: _Failure, bands: dict[str, int]) -> Body:
    format = FORMATS[failure.result.precision or failure.setup.case.dtype]
    rounded = failure.method == ROUNDED_TERM
    format = format._replace(factor_digits=format.digits) if rounded else format
    (lowest, highest), (least, most) = format.exponents, format.output_exponents
    step = max(1, (highest - lowest) // 4)
    quarters = [(low, min(low + step, highest)) for low in range(lowest, highest, step)]
    calls_on_operands = math.ceil(failure.calls / _ONE_TERM_DRAWS)
    constants = {
        "digits": format.digits,
        "factor_digits": format.factor_digits,
        "lowest": lowest,
        "highest": highest,
        "least": least,
        "most": most - (format.factor_digits > 1),
        "calls_on_operands": calls_on_operands,
        "calls": calls_on_operands * _ONE_TERM_DRAWS,
    }
    return Body(
        ("same", "product", "one_term", "attempts"),
        {**sizes({**bands, **constants}), "RANGES": [*[format.exponents] * (not rounded), *quarters]},
        {"signs": "" if _leaves_residue(failure.setup) else " * signs"},
    )


def _dense(failure: _Failure, bands: dict[str, int]) -> Body:
    case = failure.setup.case
    format, has_bias = FORMATS[case.dtype], case.variant.endswith("bias")
    normal = "torch.randn(shape).double() + torch.rand(shape).double() * 2**-29"
    blanks = {
        "draw": "torch.randint(256, shape).double() - 128" if case.dtype == "int8" else normal,
        "batch": "BATCH, " * case.variant.endswith("batched"),
        "bias": "draw(COLUMNS)" if has_bias else "0",
        "shared_bias": " ** 0  # All rows share the bias." * has_bias,
        "first": "run()",
        "moved": "product(left.roll(11, -2), right.roll(5, -1), bias.roll(5, -1))()"
        ".roll((-11, -5), (-2, -1))",
    }
    bound = 8 * (format.eps + min(format.eps, _FP32_EPS) * math.sqrt(bands["k"]) / 4)
    body = failure.bounded("product gemm", {**bands, "spread": format.spread}, blanks, bound, case.key)
    body.constants["SMALLEST"] = 0.0 if case.dtype == "int8" else 2.0 ** format.exponents[0]
    return body


def _attention(failure: _Failure) -> Body:
    case, shape = failure.setup.case, failure.shape
    pattern = "causal" if case.sizes_itself else case.variant
    masking = ["mask &= position[:, None] >= position"] * (pattern in CAUSAL_PATTERNS)
    masking += ["mask &= (position[:, None] - position).abs() <= WINDOW"] * ("window" in shape)
    lengths = "torch.linspace(max(TOKENS // 3, 2), TOKENS, DISTINCT).long()"
    masking += [f"mask &= position < {lengths}.view(-1, 1, 1, 1)"] * (pattern in PADDED_PATTERNS)
    operands = list(_ATTENTION_OPERANDS.get(pattern, ()))
    if failure.method == EQUAL_TERMS:
        operands.append(
            "# With no scores and one value for every key, no order of summation changes the output."
        )
        operands.append("host[0], host[2] = host[0] * 0, host[2][:, :, :1].expand(size)")
    elif failure.method == SHARP_SCORES:
        operands.append(
            "# Large scores make far more of an operand's lowest bit than any order of summation can."
        )
        operands.append(f"host[0], host[2] = host[0] * {SHARP_SCORES_FACTOR}, host[2].clamp(-2, 2)")
    blanks = {
        "masking": "\n".join(masking),
        "operands": "\n".join(operands),
        "layout": "\n".join(f"    {line}" for line in _ATTENTION_LAYOUTS.get(pattern, ())),
        "arguments": _ATTENTION_MASKS.get(pattern, ", attn_mask=put(mask)"),
        "backward": str(not case.sizes_itself and pattern != MASKED_DECODE),
        "first": "run()[0]",
        "moved": "run(shift=1)[0]",
    }
    distinct = {"distinct": 1, "distinct_heads": 1}
    if not case.sizes_itself:
        sequences = max(count for count in (1, 2, 5) if count <= shape["batch"])
        distinct = {"distinct": sequences, "distinct_heads": shape["heads"]}
    bound = 8 * (gradient_eps(failure.setup) + 32 * _FP32_EPS)
    body = failure.bounded("attention", shape | distinct, blanks, bound, f"attention/{pattern}-{case.dtype}")
    # There a gradient is the small difference of huge terms, and need only be finite.
    body.constants["LEAST_SCALES"] = (1, *[1e12] * 3) if pattern == NEGATIVE_SCORES else (1, 2, 4, 2)
    return body


_ATTENTION_OPERANDS = {
    MASKED_DECODE: (
        "host = [host[0][:, :, -1:], *(tensor[:, :1].expand(size) for tensor in host[1:])]",
        "upstream, mask = upstream[:, :, -1:], mask[:, :, -1:]",
    ),
    NEGATIVE_SCORES: (
        "host[0][..., 1::2], host[1][..., 2::2] = 0, 0",
        "host[0][..., 0], host[1][..., 0] = 1, -120 * HEAD_SIZE**0.5",
    ),
}
_PACKED = (
    "packed = torch.stack([tensor.transpose(1, 2) for tensor in inputs], dim=2).contiguous()",
    "inputs = [view.transpose(1, 2) for view in packed.unbind(2)]",
)
_ATTENTION_LAYOUTS = {
    "non_contiguous": _PACKED,
    MASKED_NON_CONTIGUOUS: _PACKED,
    MASKED_DECODE: ("inputs[1:] = (tensor[:, :1].contiguous().expand_as(tensor) for tensor in inputs[1:])",),
}
_ADDITIVE = ", attn_mask=(~put(mask)).to(DTYPE) * torch.finfo(DTYPE).min"
_ATTENTION_MASKS = {
    "causal": ", is_causal=True",
    "non_contiguous": "",
    MASKED_NON_CONTIGUOUS: _ADDITIVE,
    MASKED_DECODE: _ADDITIVE,
}


def _cross_entropy(failure: _Failure) -> Body:
    case = failure.setup.case
    eps = max(FORMATS[case.dtype].eps, _FP32_EPS * math.sqrt(case.shape["vocabulary"]))
    return failure.bounded("cross_entropy", case.shape, {"first": "run()[0]"}, 12 * eps, case.key)


class _Layer(NamedTuple):
    """As code."""

    names: str
    operands: str
    function: str
    formula: str


_NORMALISED = "{0} / ({0}.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight"
_ROWS = "draw(1, TOKENS, WIDTH{})"
_LAYERS = {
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


def _layers(failure: _Failure) -> Body:
    case = failure.setup.case
    exact = case.variant == "embedding"
    blanks = {
        **_LAYERS[case.variant]._asdict(),
        "upstream": "(torch.randint(3, values[:1].shape) - 1).to(DTYPE)"
        if exact
        else "draw(*values[:1].shape)",
        "first": "run()[0]",
        "moved": "run()[0].roll(1, 0)",
    }
    bound = 8 * (gradient_eps(failure.setup) + 16 * _FP32_EPS)
    body = failure.bounded("layers", case.shape, blanks, bound, case.key)
    least_scales = {"softmax": 0.5, "reduction": 4 * math.sqrt(case.shape.get("width", 1))}
    body.constants["LEAST_SCALE"] = round(float(least_scales.get(case.variant, 1)), 1)
    return Body(body.templates, body.constants, body.blanks, 0.0, body.inputs) if exact else body
