"""For each kind of case: the templates that replay it, and what to fill in."""

from gpuwatchd.diagnosis.isolation.reproducer_body import Body, gradient_eps, sizes, tolerance
from gpuwatchd.diagnosis.isolation.reproducer_kernels import kernel_body
from gpuwatchd.diagnosis.isolation.scene import Setup
from gpuwatchd.diagnosis.isolation.workarounds import release_of
from gpuwatchd.model.results import MULTI_GPU, STARTUP, Result
from gpuwatchd.worker.cases import COMPILE, MODEL_PROBES, Case
from gpuwatchd.worker.formats import FORMATS
from gpuwatchd.worker.model_configs import VOCABULARY, model_recipe

_MODERNBERT_SINCE = (4, 48)
_ONE_SCALER_SINCE = (2, 3)
_COMPILING = """\
for name, block in model.named_modules():
    if name.endswith((".mlp", ".intermediate")):
        block.forward = torch.compile(block.forward)"""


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
    if case.is_quick:
        return kernel_body(setup, failure)
    template = case.variant if case.probe == MULTI_GPU else case.probe
    pinned = ".pin_memory()" if case.variant.endswith("pinned") else ""
    return Body((template,), sizes({"mib": 1024, **failure.shape, **case.shape}), {"pinned": pinned})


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
    eps = gradient_eps(setup) if training else FORMATS[case.dtype].eps
    return Body(
        ("check", "seeded_model", "texts", *(("masked_batch", steps) if training else (case.probe,))),
        {**_text_constants(case, shortest[case.probe]), "CONFIG": config},
        blanks,
        tolerance(12 * eps + 192 * FORMATS["fp32"].eps, setup),
        model_class,
    )


def _site_model(setup: Setup) -> Body:
    case, tokens = setup.case, setup.case.shape["tokens"]
    named = {"MODEL": case.options["model"], "REMOTE_CODE": bool(case.options.get("trust_remote_code"))}
    return Body(
        ("check", "site_model", "texts", "site_model_run"),
        {**named, **_text_constants(case, max(tokens // 2, tokens - 32))},
        {"side": "", "vocabulary": "host.get_input_embeddings().num_embeddings"},
        tolerance(8 * FORMATS[case.dtype].eps, setup),
        "texts",
    )


def _text_constants(case: Case, shortest: int) -> dict[str, object]:
    tokens = case.shape["tokens"]
    return {
        **sizes({"batch": case.shape["batch"], "tokens": tokens, "shortest": min(max(shortest, 1), tokens)}),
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
