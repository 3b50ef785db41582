"""The catalogue of probes and their cases, found in `specs`. The daemon reads it, so it needs no torch."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Sequence

from . import specs
from .probe_spec import (
    ATTENTION_BACKENDS,
    COMPILE,
    DTYPE_NAMES,
    REPEAT_SECONDS,
    RUNG,
    SUSTAINED,
    THROUGHPUT,
    Case,
    ProbeSpec,
)
from .specs.attention import EMPTY_ROWS
from .specs.layers import CONVOLUTION, LAYERS

__all__ = [
    "ATTENTION_BACKENDS",
    "COMPILE",
    "CONVOLUTION",
    "DTYPE_NAMES",
    "EMPTY_ROWS",
    "FULL_PROBES",
    "LAYERS",
    "LAYERS_PROBE",
    "MODEL_PROBES",
    "QUICK_PROBES",
    "REPEAT_SECONDS",
    "REVISION",
    "RUNG",
    "SPECS",
    "SUSTAINED",
    "THROUGHPUT",
    "Case",
    "cases_of",
    "is_quick",
    "ladder",
    "site_case",
    "spec_of",
]

# The revision of the quick cases. It rises when their operands, bounds or use of memory change.
REVISION = 2
# A site's own probe may have had this name before it was built in, and keeps it.
LAYERS_PROBE = "layers"


def _find_specs() -> dict[str, ProbeSpec]:
    """Every module's spec by name, in the order in which probes run."""
    # A worker has no folder to list: its modules came over standard input.
    shipped = getattr(specs.__loader__, "modules_in", None)
    names = (
        shipped(specs.__name__) if shipped else [each.name for each in pkgutil.iter_modules(specs.__path__)]
    )
    found: list[ProbeSpec] = []
    for name in names:
        if not name.startswith("_"):
            module = importlib.import_module(f"{specs.__name__}.{name}")
            spec = getattr(module, "SPEC", None)
            if not isinstance(spec, ProbeSpec) or spec.name != name:
                raise ImportError(f"{module.__name__} must define SPEC = ProbeSpec(name={name!r}, ...)")
            found.append(spec)
    found.sort(key=lambda spec: (("quick", "full", "site").index(spec.level), spec.order, spec.name))
    return {spec.name: spec for spec in found}


_ALL_SPECS = _find_specs()
# The built-in probes.
SPECS = {name: spec for name, spec in _ALL_SPECS.items() if spec.level != "site"}
QUICK_PROBES = tuple(name for name, spec in SPECS.items() if spec.level == "quick")
# The full level includes the quick one.
FULL_PROBES = tuple(SPECS)
MODEL_PROBES = tuple(name for name, spec in SPECS.items() if spec.is_model)


def spec_of(case: Case) -> ProbeSpec:
    return _ALL_SPECS[case.module]


def is_quick(case: Case) -> bool:
    return case.probe in QUICK_PROBES and not case.is_site_probe


def cases_of(probe: str, *, small: bool, whole_memory: bool = False) -> list[Case]:
    """A probe's cases, in the shapes for a GPU or in the small ones for a CPU."""
    spec = SPECS[probe]
    return [spec.whole_memory_case] if whole_memory and spec.whole_memory_case else list(spec.cases(small))


def ladder(probe: str, *, small: bool) -> list[dict[str, int]]:
    """The shapes of a probe's throughput cases, smallest first. Empty if it has no such cases."""
    spec = SPECS.get(probe)
    return spec.ladder(small) if spec and spec.ladder else []


def site_case(
    name: str,
    *,
    model: str | None = None,
    script: str | None = None,
    args: Sequence[str] = (),
    batch: int = 8,
    tokens: int = 128,
    dtype: str = "fp32",
    trust_remote_code: bool = False,
    timeout_factor: float = 10,
) -> Case:
    """The one case of a site's own probe: a Hugging Face name or folder, or a Python script."""
    if (model is None) == (script is None):
        raise ValueError(f"probe {name} needs either a model or a script")
    if script is not None:
        return Case(name, "script", "", {}, None, {"script": script, "args": list(args)}, timeout_factor)
    options = {"model": model, "trust_remote_code": trust_remote_code}
    return Case(name, "model", dtype, {"batch": batch, "tokens": tokens}, "default", options, timeout_factor)
