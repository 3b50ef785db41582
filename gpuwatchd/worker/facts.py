"""What software an environment holds. Nothing here touches a GPU."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import sys
from typing import Any

import torch

from .components import components


def build_vendor() -> str:
    if getattr(torch.version, "hip", None):
        return "amd"
    return "nvidia" if torch.version.cuda else "cpu"


def torch_release() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def software_facts() -> dict[str, Any]:
    vendor = build_vendor()
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "vendor": vendor,
        "runtime_version": torch.version.hip if vendor == "amd" else torch.version.cuda,
        "transformers": _installed_version("transformers"),
        "components": components(),
    }


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
