"""What software an environment holds. Nothing here touches a GPU."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import sys
from typing import Any

import torch

from .components import components


def build_vendor(vendors: dict[str, Any]) -> str:
    """Which of the request's `vendors` this torch is built for, or "cpu"."""
    found = [name for name in vendors if _runtime_version(vendors[name])]
    # A runtime that imitates CUDA may set torch.version.cuda beside its own attribute.
    return min(found, key=lambda name: vendors[name]["version_attribute"] == "cuda", default="cpu")


def torch_release() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def software_facts(vendors: dict[str, Any]) -> dict[str, Any]:
    vendor = build_vendor(vendors)
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "vendor": vendor,
        "runtime_version": None if vendor == "cpu" else _runtime_version(vendors[vendor]),
        "transformers": _installed_version("transformers"),
        "components": components(),
    }


def _runtime_version(vendor: dict[str, Any]) -> str | None:
    return getattr(torch.version, vendor["version_attribute"], None)


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
