"""The spec of the `gemm` probe: matrix products in every layout and number format."""

from __future__ import annotations

import math
from typing import Iterator

from ..formats import FORMATS
from ..measurement import INTEGER_SUMS, ONE_TERM, ROUNDED_TERM
from ..probe_spec import (
    DTYPE_NAMES,
    SUSTAINED,
    THROUGHPUT,
    Case,
    ProbeSpec,
    Variations,
)
from ..reproducers import FP32_EPS, Body, Failure, sizes, templates

# Only matrix products come in these.
_EXTRA_FORMATS = ("tf32", "fp64", "int8", "fp8")
# Enough for every exponent to meet every tile in both orders.
_ONE_TERM_DRAWS = 96
_TRANSPOSED = "{0} = {0}.transpose(-1, -2).contiguous().transpose(-1, -2)"


def _cases(small: bool) -> Iterator[Case]:
    side = 128 if small else 512
    # k stays below 256: bf16 holds integers exactly up to there.
    block = {"m": side, "n": side, "k": 64 if small else 192}
    layouts = {
        "plain": block,
        "transposed": block,
        "batched": {"batch": 4 if small else 16, "m": side // 4, "n": side // 4, "k": 64},
        # Wide enough to put a tile on every compute unit of a large GPU.
        "bias": block if small else {"m": 2048, "n": 2048, "k": 64},
        "odd": {"m": side - 31, "n": side + 3, "k": 61 if small else 173},
    }
    for dtype in DTYPE_NAMES:
        for operands in ("exact", "random"):
            for layout, shape in layouts.items():
                yield Case("gemm", f"{operands}_{layout}", dtype, shape)
        yield Case("gemm", THROUGHPUT, dtype, {})
    for dtype in _EXTRA_FORMATS:
        yield Case("gemm", "exact_plain", dtype, block)
        yield Case("gemm", "random_plain", dtype, block)
        yield Case("gemm", SUSTAINED, dtype, {})


def _ladder(small: bool) -> list[dict[str, int]]:
    sides = (64, 128, 256, 512) if small else (256, 1024, 2048, 4096, 8192)
    return [dict.fromkeys("mnk", side) for side in sides]


def _reproducer(failure: Failure) -> Body:
    case, shape = failure.case, failure.shape_on(_ladder)
    band = (32 if failure.on_cpu else 128) if case.sizes_itself else 127
    bands = {**shape, "rows": min(shape["m"], band), "columns": min(shape["n"], band)}
    if failure.method in (ONE_TERM, ROUNDED_TERM):
        body = _one_term(failure, bands)
    elif failure.method == INTEGER_SUMS or case.variant.startswith("exact"):
        body = _integer_sums(failure, bands)
    else:
        body = _dense(
            failure, bands if case.sizes_itself else {**shape, "rows": shape["m"], "columns": shape["n"]}
        )
    fnuz = "uz" if case.dtype == "fp8" and failure.arch.startswith("gfx94") else ""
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


def _leaves_residue(failure: Failure) -> bool:
    """Whether exact sums come out slightly off, as RDNA's half-precision ones do with negative terms."""
    return failure.arch.startswith("gfx1") and FORMATS[failure.case.dtype].output.endswith("float16")


def _integer_sums(failure: Failure, bands: dict[str, int]) -> Body:
    case = failure.case
    blanks = {
        "bias": " + bias" * case.variant.endswith("bias"),
        "residue": ".round()" * _leaves_residue(failure),
    }
    constants = {
        **bands,
        "largest": FORMATS[case.dtype].largest_integer(bands["k"]),
        "calls": failure.calls_needed,
    }
    return Body(templates("same", "product", "integer_sums", "attempts"), sizes(constants), blanks)


def _one_term(failure: Failure, bands: dict[str, int]) -> Body:
    format = FORMATS[failure.precision or failure.case.dtype]
    rounded = failure.method == ROUNDED_TERM
    format = format._replace(factor_digits=format.digits) if rounded else format
    (lowest, highest), (least, most) = format.exponents, format.output_exponents
    step = max(1, (highest - lowest) // 4)
    quarters = [(low, min(low + step, highest)) for low in range(lowest, highest, step)]
    calls_on_operands = math.ceil(failure.calls_needed / _ONE_TERM_DRAWS)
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
        templates("same", "product", "one_term", "attempts"),
        {**sizes({**bands, **constants}), "RANGES": [*[format.exponents] * (not rounded), *quarters]},
        {"signs": "" if _leaves_residue(failure) else " * signs"},
    )


def _dense(failure: Failure, bands: dict[str, int]) -> Body:
    case = failure.case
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
    bound = 8 * (format.eps + min(format.eps, FP32_EPS) * math.sqrt(bands["k"]) / 4)
    body = failure.bounded(
        templates("product", "gemm"), {**bands, "spread": format.spread}, blanks, bound, case.key
    )
    body.constants["SMALLEST"] = 0.0 if case.dtype == "int8" else 2.0 ** format.exponents[0]
    return body


SPEC = ProbeSpec(
    name="gemm",
    level="quick",
    cases=_cases,
    order=10,
    # A product's rows are a model's batch times its length.
    varies=Variations(dtypes=DTYPE_NAMES, blas=True, sizes=("batch", "m")),
    reproducer=_reproducer,
    reproduces_causes=("blas_init_failed", "blas_execution_failed"),
    ladder=_ladder,
)
