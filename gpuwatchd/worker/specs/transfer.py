"""The spec of the `transfer` probe: copies between the host and the device."""

from __future__ import annotations

from typing import Iterator

from ..probe_spec import (
    Case,
    ProbeSpec,
)
from ..reproducers import Body, Failure, sizes, templates


def _cases(small: bool) -> Iterator[Case]:
    for direction in ("to_device", "to_host"):
        # Only a GPU's runtime can pin memory.
        for kind in ("pageable",) if small else ("pageable", "pinned"):
            yield Case("transfer", f"{direction}_{kind}", "int64", {"mib": 8 if small else 64})


def _reproducer(failure: Failure) -> Body:
    case = failure.case
    pinned = ".pin_memory()" if case.variant.endswith("pinned") else ""
    return Body(templates("transfer"), sizes({**failure.reported_shape, **case.shape}), {"pinned": pinned})


SPEC = ProbeSpec(name="transfer", level="full", cases=_cases, order=20, reproducer=_reproducer)
