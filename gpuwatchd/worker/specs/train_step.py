"""The spec of the `train_step` probe: training a small masked language model."""

from __future__ import annotations

from typing import Iterator

from ..model_configs import ModelRecipe, encoder_recipe
from ..probe_spec import (
    COMPILE,
    COMPILE_TIMEOUT_FACTOR,
    DTYPE_NAMES,
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure
from ._models import MODEL_TIMEOUT_FACTOR, MODEL_VARIATIONS, model_body

_ONE_SCALER_SINCE = (2, 3)
_COMPILING = """\
for name, block in model.named_modules():
    if name.endswith((".mlp", ".intermediate")):
        block.forward = torch.compile(block.forward)"""


def _cases(small: bool) -> Iterator[Case]:
    # Within the sliding window, so that no row is left without a key.
    shape = {"batch": 4, "tokens": 16, "heads": 1} if small else {"batch": 8, "tokens": 64, "heads": 4}
    steps = [("masked_lm", dtype) for dtype in DTYPE_NAMES] + [("checkpoint", "fp32"), ("trainer", "fp32")]
    for variant, dtype in steps:
        yield Case("train_step", variant, dtype, shape, "default", timeout_factor=MODEL_TIMEOUT_FACTOR)
    yield Case("train_step", COMPILE, "fp32", shape, "default", timeout_factor=COMPILE_TIMEOUT_FACTOR)


def _recipe(case: Case, modern: bool) -> ModelRecipe:
    # Only the checkpoint case wants chance, to show that the generator's state was restored.
    dropout = 0.1 if case.variant == "checkpoint" else 0.0
    return encoder_recipe(case, "ForMaskedLM", modern=modern, dropout=dropout)


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    steps = case.variant if case.variant in ("checkpoint", "trainer") else "train_step"
    return model_body(
        failure,
        _recipe,
        ("masked_batch", steps),
        shortest=max(case.shape["tokens"] // 2, 2),
        eps=failure.gradient_eps,
        weights="torch.float32",
        compiling=_COMPILING if case.variant == COMPILE else "",
        autocast="enabled=False" if case.dtype == "fp32" else "dtype=DTYPE",
        scaler=_scaler(failure),
    )


def _scaler(failure: Failure) -> str:
    release = failure.torch_release
    start = (
        "torch.cuda.amp.GradScaler("
        if release and release < _ONE_SCALER_SINCE
        else "torch.amp.GradScaler(DEVICE, "
    )
    return f"{start}init_scale=256.0, enabled={failure.case.dtype == 'fp16'})"


SPEC = ProbeSpec(
    name="train_step",
    level="full",
    cases=_cases,
    order=50,
    varies=MODEL_VARIATIONS,
    reproducer=_reproducer,
    is_model=True,
    model_recipe=_recipe,
)
