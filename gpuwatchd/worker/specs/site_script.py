"""The spec of a site's own [[probe]] that names a script."""

from __future__ import annotations

from ..probe_spec import (
    ProbeSpec,
    Variations,
)
from ..reproducers import Body, Failure, templates


def _reproducer(failure: Failure) -> Body:
    options = failure.case.options
    return Body(templates("script"), {"SCRIPT": options["script"], "ARGS": options["args"]})


SPEC = ProbeSpec(
    name="site_script",
    level="site",
    cases=lambda small: (),
    # The script may simply need a GPU.
    varies=Variations(cpu=False),
    reproducer=_reproducer,
)
