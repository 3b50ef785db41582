"""The variables that change which GPUs a runtime sees, or which libraries it loads."""

from __future__ import annotations

import os
from typing import Sequence

_NAMES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def gpu_variables(masks: Sequence[str]) -> dict[str, str]:
    """`masks` are the vendors' visibility variables."""
    names = {*_NAMES, *masks}
    return {
        name: value
        for name, value in os.environ.items()
        if name in names or name.endswith("_VISIBLE_DEVICES") or name.startswith("HSA_OVERRIDE_GFX_VERSION")
    }
