"""The spec of the `attention` probe: scaled_dot_product_attention on each backend and mask pattern."""

from __future__ import annotations

from typing import Iterator

from ..formats import SHARP_SCORES_FACTOR
from ..measurement import EQUAL_TERMS, SHARP_SCORES
from ..probe_spec import (
    ATTENTION_BACKENDS,
    DTYPE_NAMES,
    THROUGHPUT,
    Case,
    ProbeSpec,
    Variations,
)
from ..reproducers import FP32_EPS, Body, Failure, templates

# Padded sliding-window attention, in which some query rows see no key.
EMPTY_ROWS = "empty_rows"
# An additive mask on views into one tensor; and one query on keys that all heads share.
MASKED_NON_CONTIGUOUS = "masked_non_contiguous"
MASKED_DECODE = "masked_decode"
# A masked length of 64 modulo 128, with every score far below zero.
NEGATIVE_SCORES = "negative_scores"
CAUSAL_PATTERNS = ("causal", MASKED_NON_CONTIGUOUS, NEGATIVE_SCORES)
PADDED_PATTERNS = ("padded", "many_short", EMPTY_ROWS, MASKED_NON_CONTIGUOUS, MASKED_DECODE)


def _cases(small: bool) -> Iterator[Case]:
    if small:
        long = {"batch": 2, "heads": 2, "tokens": 48, "head_size": 32}
        short = {"batch": 2050, "heads": 1, "tokens": 8, "head_size": 8}
    else:
        long = {"batch": 4, "heads": 4, "tokens": 256, "head_size": 64}
        short = {"batch": 2050, "heads": 12, "tokens": 8, "head_size": 64}
    windowed = {**long, "window": long["tokens"] // 8}
    odd = {**long, "tokens": long["tokens"] - 7}
    patterns = {
        "causal": long,
        "padded": long,
        "sliding_window": windowed,
        "non_contiguous": odd,
        "many_short": short,
        EMPTY_ROWS: windowed,
        MASKED_NON_CONTIGUOUS: odd,
        MASKED_DECODE: {
            "batch": 3,
            "heads": 4 if small else 16,
            "tokens": 14,
            "head_size": 32 if small else 128,
        },
        NEGATIVE_SCORES: {**long, "tokens": 64 if small else 192},
    }
    for backend in ATTENTION_BACKENDS:
        for dtype in DTYPE_NAMES:
            for pattern, shape in patterns.items():
                yield Case("attention", pattern, dtype, shape, backend)
    for dtype in DTYPE_NAMES:
        yield Case("attention", THROUGHPUT, dtype, {}, "default")


def _ladder(small: bool) -> list[dict[str, int]]:
    heads, tokens, head_size = (2, 128, 32) if small else (4, 1024, 128)
    return [
        {"batch": batch, "heads": heads, "tokens": tokens, "head_size": head_size} for batch in (1, 4, 16, 64)
    ]


def _reproducer(failure: Failure) -> Body:
    case, shape = failure.case, failure.shape_on(_ladder)
    pattern = "causal" if case.sizes_itself else case.variant
    masking = ["mask &= position[:, None] >= position"] * (pattern in CAUSAL_PATTERNS)
    masking += ["mask &= (position[:, None] - position).abs() <= WINDOW"] * ("window" in shape)
    lengths = "torch.linspace(max(TOKENS // 3, 2), TOKENS, DISTINCT).long()"
    masking += [f"mask &= position < {lengths}.view(-1, 1, 1, 1)"] * (pattern in PADDED_PATTERNS)
    operands = list(_OPERANDS.get(pattern, ()))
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
        "layout": "\n".join(f"    {line}" for line in _LAYOUTS.get(pattern, ())),
        "arguments": _MASKS.get(pattern, ", attn_mask=put(mask)"),
        "backward": str(not case.sizes_itself and pattern != MASKED_DECODE),
        "first": "run()[0]",
        "moved": "run(shift=1)[0]",
    }
    distinct = {"distinct": 1, "distinct_heads": 1}
    if not case.sizes_itself:
        sequences = max(count for count in (1, 2, 5) if count <= shape["batch"])
        distinct = {"distinct": sequences, "distinct_heads": shape["heads"]}
    bound = 8 * (failure.gradient_eps + 32 * FP32_EPS)
    body = failure.bounded(
        templates("attention"), {**shape, **distinct}, blanks, bound, f"attention/{pattern}-{case.dtype}"
    )
    # There a gradient is the small difference of huge terms, and need only be finite.
    body.constants["LEAST_SCALES"] = (1, *[1e12] * 3) if pattern == NEGATIVE_SCORES else (1, 2, 4, 2)
    return body


_OPERANDS = {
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
_LAYOUTS = {
    "non_contiguous": _PACKED,
    MASKED_NON_CONTIGUOUS: _PACKED,
    MASKED_DECODE: ("inputs[1:] = (tensor[:, :1].contiguous().expand_as(tensor) for tensor in inputs[1:])",),
}
_ADDITIVE = ", attn_mask=(~put(mask)).to(DTYPE) * torch.finfo(DTYPE).min"
_MASKS = {
    "causal": ", is_causal=True",
    "non_contiguous": "",
    MASKED_NON_CONTIGUOUS: _ADDITIVE,
    MASKED_DECODE: _ADDITIVE,
}

SPEC = ProbeSpec(
    name="attention",
    level="quick",
    cases=_cases,
    order=20,
    varies=Variations(
        backends=ATTENTION_BACKENDS,
        dtypes=DTYPE_NAMES,
        blas=True,
        mask=True,
        unmasked_variants=("non_contiguous",),
        sizes=("batch", "tokens"),
    ),
    reproducer=_reproducer,
    reproduces_causes=("attention_backend_unavailable",),
    ladder=_ladder,
    forces_attention_backends=True,
)
