"""The spec of the `decoder` probe: a small GPT-2 and a small Llama on batches padded on the left."""

from __future__ import annotations

from typing import Iterator

from ..formats import FORMATS
from ..model_configs import ModelRecipe, decoder_recipe
from ..probe_spec import (
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure
from ._models import MODEL_VARIATIONS, model_body, model_cases


def _cases(small: bool) -> Iterator[Case]:
    shape = {"batch": 3, "tokens": 24, "heads": 4} if small else {"batch": 8, "tokens": 128, "heads": 8}
    return model_cases("decoder", {"gpt2": shape, "llama": shape})


def _recipe(case: Case, modern: bool) -> ModelRecipe:
    return decoder_recipe(case)


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    shortest, eps = max(case.shape["tokens"] // 2, 7), FORMATS[case.dtype].eps
    return model_body(failure, _recipe, ("decoder",), shortest=shortest, eps=eps, side=".flip(1)")


SPEC = ProbeSpec(
    name="decoder",
    level="full",
    cases=_cases,
    order=40,
    varies=MODEL_VARIATIONS,
    reproducer=_reproducer,
    reproduces_causes=("hsa_exception",),
    is_model=True,
    model_recipe=_recipe,
)
