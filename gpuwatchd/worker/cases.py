"""The cases of each probe. The daemon reads this list too, so it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

DTYPE_NAMES = ("fp32", "fp16", "bf16")
# Only matrix products come in these.
EXTRA_FORMATS = ("tf32", "fp64", "int8", "fp8")
ATTENTION_BACKENDS = ("default", "math", "flash", "efficient", "cudnn")
# Padded sliding-window attention, in which some query rows see no key.
EMPTY_ROWS = "empty_rows"
# An additive mask on views into one tensor; and one query on keys that all heads share.
MASKED_NON_CONTIGUOUS = "masked_non_contiguous"
MASKED_DECODE = "masked_decode"
# A masked length of 64 modulo 128, with every score far below zero.
NEGATIVE_SCORES = "negative_scores"
CAUSAL_PATTERNS = ("causal", MASKED_NON_CONTIGUOUS, NEGATIVE_SCORES)
PADDED_PATTERNS = ("padded", "many_short", EMPTY_ROWS, MASKED_NON_CONTIGUOUS, MASKED_DECODE)
THROUGHPUT = "throughput"
# Sized like a throughput case, but shorter, and not timed for snapshots.
SUSTAINED = "sustained"
CONVOLUTION = "convolution"
LAYERS = ("layer_norm", "rms_norm", "softmax", "gelu", "embedding", "reduction", CONVOLUTION)
# The option that has a case go on repeating its kernel for this long, in search of a rare fault.
REPEAT_SECONDS = "repeat_seconds"
# Of the quick cases. It rises when their operands, bounds or use of memory change.
REVISION = 2
# The option that holds a throughput case to its shape, which is this rung of its ladder.
RUNG = "rung"
# The encoder's batch whose padding reaches beyond the sliding window.
LONG_PADDED = "long_padded"
COMPILE = "compile"
MODEL_PROBES = ("encoder", "decoder", "train_step")
# The first model case of a worker also pays for importing transformers.
_MODEL_TIMEOUT_FACTOR = 3
_COMPILE_TIMEOUT_FACTOR = 6


@dataclass(frozen=True)
class Case:
    probe: str
    variant: str
    dtype: str
    shape: dict[str, int]
    backend: str | None = None
    # An experiment's switches (mask, blas, compile, trace), or what a site's probe runs (model, script).
    options: dict[str, Any] = field(default_factory=dict)
    # Multiplies the configured deadline.
    timeout_factor: float = 1

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.backend, self.variant, self.dtype)))

    @property
    def is_site_probe(self) -> bool:
        return "script" in self.options or "model" in self.options

    @property
    def is_quick(self) -> bool:
        return self.probe in QUICK_PROBES and not self.is_site_probe

    @property
    def is_throughput(self) -> bool:
        return self.variant == THROUGHPUT

    @property
    def sizes_itself(self) -> bool:
        return self.variant in (THROUGHPUT, SUSTAINED)

    @property
    def key(self) -> str:
        # One worker times a case on several rungs.
        rung = f"@{self.options[RUNG]}" if RUNG in self.options else ""
        return f"{self.probe}/{self.name}{rung}"


def _gemm(small: bool) -> Iterator[Case]:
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
    for dtype in EXTRA_FORMATS:
        yield Case("gemm", "exact_plain", dtype, block)
        yield Case("gemm", "random_plain", dtype, block)
        yield Case("gemm", SUSTAINED, dtype, {})


def _attention(small: bool) -> Iterator[Case]:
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


def ladder(probe: str, *, small: bool) -> list[dict[str, int]]:
    """The shapes of a throughput case, smallest first. Stored snapshots hold them, so they never change."""
    if probe == "gemm":
        sides = (64, 128, 256, 512) if small else (256, 1024, 2048, 4096, 8192)
        return [dict.fromkeys("mnk", side) for side in sides]
    heads, tokens, head_size = (2, 128, 32) if small else (4, 1024, 128)
    return [
        {"batch": batch, "heads": heads, "tokens": tokens, "head_size": head_size} for batch in (1, 4, 16, 64)
    ]


def _cross_entropy(small: bool) -> Iterator[Case]:
    for dtype in DTYPE_NAMES:
        yield Case("cross_entropy", "vocab16", dtype, {"batch": 64 if small else 1024, "vocabulary": 16})
        yield Case("cross_entropy", "vocab50257", dtype, {"batch": 6 if small else 64, "vocabulary": 50257})


def _layers(small: bool) -> Iterator[Case]:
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
            slowness = _COMPILE_TIMEOUT_FACTOR if layer == CONVOLUTION else 1
            yield Case("layers", layer, dtype, shapes.get(layer, rows), timeout_factor=slowness)


def _memory(small: bool) -> Iterator[Case]:
    yield Case("memory", "patterns", "int64", {"mib": 32 if small else 1024})


def _transfer(small: bool) -> Iterator[Case]:
    for direction in ("to_device", "to_host"):
        # Only a GPU's runtime can pin memory.
        for kind in ("pageable",) if small else ("pageable", "pinned"):
            yield Case("transfer", f"{direction}_{kind}", "int64", {"mib": 8 if small else 64})


def _model_cases(probe: str, shapes: dict[str, dict[str, int]]) -> Iterator[Case]:
    for backend in ("default", "eager"):
        for variant, shape in shapes.items():
            for dtype in DTYPE_NAMES:
                yield Case(probe, variant, dtype, shape, backend, timeout_factor=_MODEL_TIMEOUT_FACTOR)


def _encoder(small: bool) -> Iterator[Case]:
    heads = 1 if small else 4
    shapes = {
        "many_short": {"batch": 2050, "tokens": 4 if small else 8, "heads": heads},
        LONG_PADDED: {
            "batch": 3 if small else 8,
            "tokens": 192 if small else 512,
            "heads": heads,
            "window": 64,
        },
    }
    return _model_cases("encoder", shapes)


def _decoder(small: bool) -> Iterator[Case]:
    shape = {"batch": 3, "tokens": 24, "heads": 4} if small else {"batch": 8, "tokens": 128, "heads": 8}
    return _model_cases("decoder", {"gpt2": shape, "llama": shape})


def _train_step(small: bool) -> Iterator[Case]:
    # Within the sliding window, so that no row is left without a key.
    shape = {"batch": 4, "tokens": 16, "heads": 1} if small else {"batch": 8, "tokens": 64, "heads": 4}
    steps = [("masked_lm", dtype) for dtype in DTYPE_NAMES] + [("checkpoint", "fp32"), ("trainer", "fp32")]
    for variant, dtype in steps:
        yield Case("train_step", variant, dtype, shape, "default", timeout_factor=_MODEL_TIMEOUT_FACTOR)
    yield Case("train_step", COMPILE, "fp32", shape, "default", timeout_factor=_COMPILE_TIMEOUT_FACTOR)


def _multi_gpu(small: bool) -> Iterator[Case]:
    # First, while the worker holds no context on the other GPUs beside those of the ranks.
    yield Case("multi_gpu", "all_reduce", "fp32", {"mib": 1 if small else 32}, timeout_factor=3)
    if not small:
        yield Case("multi_gpu", "peer_copy", "int64", {"mib": 32}, timeout_factor=2)


_QUICK = {"gemm": _gemm, "attention": _attention, "cross_entropy": _cross_entropy, "layers": _layers}
_CASES = {
    **_QUICK,
    "memory": _memory,
    "transfer": _transfer,
    "encoder": _encoder,
    "decoder": _decoder,
    "train_step": _train_step,
    "multi_gpu": _multi_gpu,
}
QUICK_PROBES = tuple(_QUICK)
# A site's own probe may have had this name before it was built in, and keeps it.
LAYERS_PROBE = "layers"
FULL_PROBES = tuple(_CASES)


def cases_of(probe: str, *, small: bool, whole_memory: bool = False) -> list[Case]:
    """A probe's cases, in the shapes for a GPU or in the small ones for a CPU."""
    if probe == "memory" and whole_memory:
        # With no size, the worker takes most of what it finds free.
        return [Case("memory", "whole", "int64", {}, timeout_factor=5)]
    return list(_CASES[probe](small))


def site_case(
    name: str,
    *,
    model: str | None = None,
    script: str | None = None,
    args: Sequence[str] = (),
    batch: int = 8,
    tokens: int = 128,
    dtype: str = "fp32",
    trust_remote_code: bool = False,
    timeout_factor: float = 10,
) -> Case:
    """The one case of a site's own probe: a Hugging Face name or folder, or a Python script."""
    if (model is None) == (script is None):
        raise ValueError(f"probe {name} needs either a model or a script")
    if script is not None:
        return Case(name, "script", "", {}, None, {"script": script, "args": list(args)}, timeout_factor)
    options = {"model": model, "trust_remote_code": trust_remote_code}
    return Case(name, "model", dtype, {"batch": batch, "tokens": tokens}, "default", options, timeout_factor)
