"""The spec of the `encoder` probe: a small ModernBERT that classifies padded batches."""

from __future__ import annotations

from typing import Iterator

from ..formats import FORMATS
from ..model_configs import ModelRecipe, encoder_recipe
from ..probe_spec import (
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure
from ._models import MODEL_VARIATIONS, model_body, model_cases

# The batch whose padding reaches beyond the sliding window.
LONG_PADDED = "long_padded"


def _cases(small: bool) -> Iterator[Case]:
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
    return model_cases("encoder", shapes)


def _recipe(case: Case, modern: bool) -> ModelRecipe:
    return encoder_recipe(case, "ForSequenceClassification", modern=modern)


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    return model_body(
        failure, _recipe, ("encoder",), shortest=case.shape["tokens"] // 3, eps=FORMATS[case.dtype].eps
    )


SPEC = ProbeSpec(
    name="encoder",
    level="full",
    cases=_cases,
    order=30,
    varies=MODEL_VARIATIONS,
    reproducer=_reproducer,
    reproduces_causes=("hsa_exception",),
    is_model=True,
    model_recipe=_recipe,
)
