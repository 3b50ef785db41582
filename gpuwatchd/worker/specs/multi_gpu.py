"""The spec of the `multi_gpu` probe: an all-reduce, and copies from GPU to GPU."""

from __future__ import annotations

from typing import Iterator

from ..probe_spec import (
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure, sizes, templates


def _cases(small: bool) -> Iterator[Case]:
    # First, while the worker holds no context on the other GPUs beside those of the ranks.
    yield Case("multi_gpu", "all_reduce", "fp32", {"mib": 1 if small else 32}, timeout_factor=3)
    if not small:
        yield Case("multi_gpu", "peer_copy", "int64", {"mib": 32}, timeout_factor=2)


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    return Body(templates(case.variant), sizes({**failure.reported_shape, **case.shape}))


SPEC = ProbeSpec(name="multi_gpu", level="full", cases=_cases, order=60, reproducer=_reproducer)
