"""The spec of the `cross_entropy` probe: the loss over a tiny vocabulary and over GPT-2's."""

from __future__ import annotations

import math
from typing import Iterator

from ..formats import FORMATS
from ..probe_spec import (
    DTYPE_NAMES,
    Case,
    ProbeSpec,
    Variations,
)
from ..reproducers import FP32_EPS, Body, Failure, templates


def _cases(small: bool) -> Iterator[Case]:
    for dtype in DTYPE_NAMES:
        yield Case("cross_entropy", "vocab16", dtype, {"batch": 64 if small else 1024, "vocabulary": 16})
        yield Case("cross_entropy", "vocab50257", dtype, {"batch": 6 if small else 64, "vocabulary": 50257})


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    eps = max(FORMATS[case.dtype].eps, FP32_EPS * math.sqrt(case.shape["vocabulary"]))
    return failure.bounded(templates("cross_entropy"), case.shape, {"first": "run()[0]"}, 12 * eps, case.key)


SPEC = ProbeSpec(
    name="cross_entropy",
    level="quick",
    cases=_cases,
    order=30,
    varies=Variations(dtypes=DTYPE_NAMES, sizes=("batch",)),
    reproducer=_reproducer,
    reproduces_causes=("label_out_of_range",),
)
