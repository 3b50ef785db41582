"""The spec of a site's own [[probe]] that names a model."""

from __future__ import annotations

from ..formats import FORMATS
from ..probe_spec import (
    ProbeSpec,
)
from ..reproducers import Body, Failure, templates
from ._models import MODEL_VARIATIONS, text_constants


def _reproducer(failure: Failure) -> Body:
    case, tokens = failure.case, failure.case.shape["tokens"]
    named = {"MODEL": case.options["model"], "REMOTE_CODE": bool(case.options.get("trust_remote_code"))}
    return Body(
        templates("check", "site_model", "texts", "site_model_run"),
        {**named, **text_constants(case, max(tokens // 2, tokens - 32))},
        {"side": "", "vocabulary": "host.get_input_embeddings().num_embeddings"},
        failure.tolerance(8 * FORMATS[case.dtype].eps),
        "texts",
    )


SPEC = ProbeSpec(
    name="site_model",
    level="site",
    cases=lambda small: (),
    varies=MODEL_VARIATIONS,
    reproducer=_reproducer,
    is_model=True,
)
