"""What the specs of the probes that run a whole transformers model have in common."""

from __future__ import annotations

from typing import Callable, Iterator

from ..model_configs import VOCABULARY, ModelRecipe
from ..probe_spec import (
    ATTENTION_BACKENDS,
    DTYPE_NAMES,
    Case,
    Variations,
)
from ..reproducers import FP32_EPS, Body, Failure, sizes, templates

# The first model case of a worker also pays for importing transformers.
MODEL_TIMEOUT_FACTOR = 3
MODEL_VARIATIONS = Variations(
    backends=("eager", *ATTENTION_BACKENDS),
    dtypes=DTYPE_NAMES,
    blas=True,
    mask=True,
    # Some releases of transformers compile parts of ModernBERT unasked.
    compile=True,
    trace=True,
    sizes=("batch", "tokens"),
)
_MODERNBERT_SINCE = (4, 48)


def model_cases(probe: str, shapes: dict[str, dict[str, int]]) -> Iterator[Case]:
    for backend in ("default", "eager"):
        for variant, shape in shapes.items():
            for dtype in DTYPE_NAMES:
                yield Case(probe, variant, dtype, shape, backend, timeout_factor=MODEL_TIMEOUT_FACTOR)


def model_body(
    failure: Failure,
    recipe: Callable[[Case, bool], ModelRecipe],
    steps: tuple[str, ...],
    *,
    shortest: int,
    eps: float,
    **blanks: str,
) -> Body:
    """A reproducer that builds the recipe's model and a padded batch, then runs the templates in `steps`.

    `shortest` is the length of the shortest text. `blanks` add to the shared ones, or replace them.
    """
    release = failure.transformers_release
    config_class, model_class, config = recipe(failure.case, not release or release >= _MODERNBERT_SINCE)
    shared = {
        "config_class": config_class,
        "model_class": model_class,
        "uncompiled": ", reference_compile=False" if model_class.startswith("Modern") else "",
        "weights": "DTYPE",
        "compiling": "",
        "side": "",
        "vocabulary": str(VOCABULARY),
    }
    return Body(
        templates("check", "seeded_model", "texts", *steps),
        {**text_constants(failure.case, shortest), "CONFIG": config},
        {**shared, **blanks},
        failure.tolerance(12 * eps + 192 * FP32_EPS),
        model_class,
    )


def text_constants(case: Case, shortest: int) -> dict[str, object]:
    tokens = case.shape["tokens"]
    return {
        **sizes({"batch": case.shape["batch"], "tokens": tokens, "shortest": min(max(shortest, 1), tokens)}),
        # None is SDPA wherever the model has it.
        "ATTENTION": {"eager": "eager", "default": None}.get(case.backend or "default", "sdpa"),
    }
