"""The spec of the `memory` probe: patterns written to the device's memory and read back."""

from __future__ import annotations

from typing import Iterator

from ..probe_spec import (
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure, sizes, templates

_GPU_MIB = 1024


def _cases(small: bool) -> Iterator[Case]:
    yield Case("memory", "patterns", "int64", {"mib": 32 if small else _GPU_MIB})


def _reproducer(failure: Failure) -> Body:
    return Body(templates("memory"), sizes({"mib": _GPU_MIB, **failure.reported_shape, **failure.case.shape}))


SPEC = ProbeSpec(
    name="memory",
    level="full",
    cases=_cases,
    order=10,
    reproducer=_reproducer,
    # With no size, the worker takes most of what it finds free.
    whole_memory_case=Case("memory", "whole", "int64", {}, timeout_factor=5),
    cases_sized_by_memory=("patterns-int64",),
)
