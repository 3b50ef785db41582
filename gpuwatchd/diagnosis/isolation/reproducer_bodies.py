"""For each kind of case: the templates that replay it, and what to fill in."""

import math
import zlib
from dataclasses import dataclass, field, replace

from gpuwatchd.diagnosis.isolation.scene import Setup
from gpuwatchd.diagnosis.isolation.workarounds import release_of
from gpuwatchd.model.results import MULTI_GPU, STARTUP, Result
from gpuwatchd.worker.cases import COMPILE, EMPTY_ROWS, MODEL_PROBES, THROUGHPUT, Case, ladder
from gpuwatchd.worker.model_configs import VOCABULARY, model_recipe

_EPS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
# As in the probes, where a fused GPU kernel within this is imprecise and not wrong.
_GPU_TOLERANCE = 0.01
_MODERNBERT_SINCE = (4, 48)
_ONE_SCALER_SINCE = (2, 3)
_COMPILING = """\
for name, block in model.named_modules():
    if name.endswith((".mlp", ".intermediate")):
        block.forward = torch.compile(block.forward)"""


@dataclass(frozen=True)
class Body:
    templates: tuple[str, ...]
    # Written with repr(), so they may hold any text.
    constants: dict[str, object] = field(default_factory=dict)
    # Code, so never text from outside.
    blanks: dict[str, str] = field(default_factory=dict)
    # Relative to the largest expected value. None where nothing is compared within a bound.
    tolerance: float | None = None
    # What the probe seeds its inputs by.
    inputs: str = ""

    def seed(self, round_seed: int | None) -> int:
        return zlib.crc32(f"{round_seed} {self.inputs}".encode())


def body_for(setup: Setup, failure: Result) -> Body:
    case = setup.case
    if failure.case == STARTUP:
        return Body(("startup",))
    if "script" in case.options:
        return Body(("script",), {"SCRIPT": case.options["script"], "ARGS": case.options["args"]})
    if "model" in case.options:
        return _site_model(setup)
    if case.probe in MODEL_PROBES:
        return _model(setup, failure)
    if case.probe == "gemm":
        return _gemm(setup, failure)
    if case.probe == "attention":
        return _attention(setup, failure)
    if case.probe == "cross_entropy":
        eps = max(_EPS[case.dtype], _EPS["fp32"] * math.sqrt(case.shape["vocabulary"]))
        return Body(("cross_entropy",), _sizes(case.shape), {}, _tolerance(12 * eps, setup), case.key)
    template = case.variant if case.probe == MULTI_GPU else case.probe
    pinned = ".pin_memory()" if case.variant.endswith("pinned") else ""
    return Body((template,), _sizes({"mib": 1024, **failure.shape, **case.shape}), {"pinned": pinned})


def _sizes(shape: dict[str, int]) -> dict[str, object]:
    return {name.upper(): size for name, size in shape.items()}


def _tolerance(bound: float, setup: Setup) -> float:
    return float(f"{bound if setup.gpu.vendor == 'cpu' else max(bound, _GPU_TOLERANCE):.2g}")


def _gradient_eps(setup: Setup) -> float:
    # MI200 computes fp16's backward products in bf16.
    return _EPS["bf16" if (setup.case.dtype, setup.gpu.arch) == ("fp16", "gfx90a") else setup.case.dtype]


def _reached_shape(setup: Setup, failure: Result) -> dict[str, int]:
    # A throughput case that died never said which size it had reached.
    return setup.case.shape or failure.shape or ladder(setup.case.probe, small=setup.gpu.vendor == "cpu")[-1]


def _gemm(setup: Setup, failure: Result) -> Body:
    case = setup.case
    shape = _reached_shape(setup, failure)
    tolerance = _tolerance(8 * (_EPS[case.dtype] + _EPS["fp32"] * math.sqrt(shape["k"]) / 4), setup)
    if case.variant == THROUGHPUT:
        return Body(("throughput",), _sizes(shape), {}, tolerance, case.key)
    kind, _, layout = case.variant.partition("_")
    draw = "return torch.randn(shape).to(DTYPE)"
    if kind == "exact":
        largest = int(math.sqrt((256 if case.dtype == "bf16" else 2048) / (shape["k"] + 1)))
        # RDNA's half-precision products leave a residue; this is still below one unit of any sum.
        rdna = (setup.gpu.arch or "").startswith("gfx1") and case.dtype != "fp32"
        tolerance = 2.0**-12 if rdna else 0.0
        draw = (
            "# Integers this small add up exactly in any order.\n"
            f"    values = torch.randint({2 * largest}, shape) - {largest}\n"
            "    return (values + (values >= 0)).to(DTYPE)"
        )
    operands = {
        "transposed": "draw(K, M).t(), draw(N, K).t(), torch.zeros(1)",
        "batched": "draw(BATCH, M, K), draw(BATCH, K, N), torch.zeros(1)",
        "bias": "draw(M, K), draw(N, K).t(), draw(N)",
    }.get(layout, "draw(M, K), draw(K, N), torch.zeros(1)")
    product = "torch.addmm(bias, left, right)" if layout == "bias" else "left @ right"
    return Body(
        ("gemm",),
        _sizes(shape),
        {"draw": draw, "operands": operands, "product": product},
        tolerance,
        case.key,
    )


def _attention(setup: Setup, failure: Result) -> Body:
    case = setup.case
    if case.variant == THROUGHPUT:
        case = replace(case, variant="causal", shape=_reached_shape(setup, failure))
    masking, layout, arguments = [], "", ", attn_mask=mask[rows].to(DEVICE)"
    if case.variant == "causal":
        masking, arguments = ["mask &= position[:, None] >= position"], ", is_causal=True"
    elif case.variant == "non_contiguous":
        arguments = ""
        layout = (
            "packed = torch.stack([tensor.transpose(1, 2) for tensor in inputs], dim=2).contiguous()\n"
            "inputs = [view.transpose(1, 2) for view in packed.unbind(2)]"
        )
    if "window" in case.shape:
        masking.append("mask &= (position[:, None] - position).abs() <= WINDOW")
    if case.variant in ("padded", "many_short", EMPTY_ROWS):
        lengths = "torch.linspace(max(TOKENS // 3, 1), TOKENS, DISTINCT).long()"
        masking.append(f"mask &= position < {lengths}.view(-1, 1, 1, 1)")
    distinct = max(count for count in (1, 2, 5) if count <= case.shape["batch"])
    return Body(
        ("attention",),
        _sizes({**case.shape, "distinct": distinct}),
        {"masking": "\n".join(masking), "layout": layout, "arguments": arguments},
        _tolerance(12 * _gradient_eps(setup) + 24 * _EPS["fp32"], setup),
        f"attention/{case.variant}-{case.dtype}",
    )


def _model(setup: Setup, failure: Result) -> Body:
    case, tokens = setup.case, setup.case.shape["tokens"]
    release = release_of(failure.versions.get("transformers", ""))
    config_class, model_class, config = model_recipe(case, modern=not release or release >= _MODERNBERT_SINCE)
    training = case.probe == "train_step"
    steps = case.variant if case.variant in ("checkpoint", "trainer") else "train_step"
    shortest = {"encoder": tokens // 3, "decoder": max(tokens // 2, 7), "train_step": max(tokens // 2, 2)}
    blanks = {
        "config_class": config_class,
        "model_class": model_class,
        "uncompiled": ", reference_compile=False" if model_class.startswith("Modern") else "",
        "weights": "torch.float32" if training else "DTYPE",
        "compiling": _COMPILING if case.variant == COMPILE else "",
        "side": ".flip(1)" if case.probe == "decoder" else "",
        "vocabulary": str(VOCABULARY),
        "autocast": "enabled=False" if case.dtype == "fp32" else "dtype=DTYPE",
        "scaler": _scaler(case, failure),
    }
    eps = _gradient_eps(setup) if training else _EPS[case.dtype]
    return Body(
        ("seeded_model", "texts", *(("masked_batch", steps) if training else (case.probe,))),
        {**_text_constants(case, shortest[case.probe]), "CONFIG": config},
        blanks,
        _tolerance(12 * eps + 192 * _EPS["fp32"], setup),
        model_class,
    )


def _site_model(setup: Setup) -> Body:
    case, tokens = setup.case, setup.case.shape["tokens"]
    named = {"MODEL": case.options["model"], "REMOTE_CODE": bool(case.options.get("trust_remote_code"))}
    return Body(
        ("site_model", "texts", "site_model_run"),
        {**named, **_text_constants(case, max(tokens // 2, tokens - 32))},
        {"side": "", "vocabulary": "host.get_input_embeddings().num_embeddings"},
        _tolerance(8 * _EPS[case.dtype], setup),
        "texts",
    )


def _text_constants(case: Case, shortest: int) -> dict[str, object]:
    tokens = case.shape["tokens"]
    return {
        **_sizes({"batch": case.shape["batch"], "tokens": tokens, "shortest": min(max(shortest, 1), tokens)}),
        # None is SDPA wherever the model has it.
        "ATTENTION": {"eager": "eager", "default": None}.get(case.backend or "default", "sdpa"),
    }


def _scaler(case: Case, failure: Result) -> str:
    release = release_of(failure.versions.get("torch", ""))
    start = (
        "torch.cuda.amp.GradScaler("
        if release and release < _ONE_SCALER_SINCE
        else "torch.amp.GradScaler(DEVICE, "
    )
    return f"{start}init_scale=256.0, enabled={case.dtype == 'fp16'})"
