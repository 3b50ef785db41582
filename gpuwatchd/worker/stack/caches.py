"""Whether downloaded models and compiled kernels can be stored."""

from __future__ import annotations

import contextlib
import errno
import getpass
import os
import tempfile
from typing import Any, NamedTuple

from .space import measure_space


class _Cache(NamedTuple):
    name: str
    holds: str
    # Each with the folder below its value. The first that is set decides.
    variables: dict[str, str]
    default: str


def examine_caches(vendor: str) -> list[dict[str, Any]]:
    return [_examine(cache) for cache in _caches(vendor)]


def _caches(vendor: str) -> list[_Cache]:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "TRANSFORMERS_CACHE": "", "HF_HOME": "hub"}
    inductor = f"{os.environ.get('TMPDIR') or '/tmp'}/torchinductor_{_user_name()}"
    caches = [
        _Cache("Hugging Face", "models", hub, f"{base}/huggingface/hub"),
        _Cache("torch.hub", "models", {"TORCH_HOME": ""}, f"{base}/torch"),
        _Cache("Inductor", "kernels", {"TORCHINDUCTOR_CACHE_DIR": ""}, inductor),
        _Cache(
            "Triton", "kernels", {"TRITON_CACHE_DIR": "", "TRITON_HOME": ".triton/cache"}, "~/.triton/cache"
        ),
    ]
    if vendor == "amd":
        caches += [
            _Cache("MIOpen tuning", "kernels", {"MIOPEN_USER_DB_PATH": ""}, "~/.config/miopen"),
            _Cache("MIOpen kernel", "kernels", {"MIOPEN_CUSTOM_CACHE_DIR": ""}, "~/.cache/miopen"),
        ]
    return caches


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def _examine(cache: _Cache) -> dict[str, Any]:
    variable = next((name for name in cache.variables if os.environ.get(name)), None)
    path = os.path.join(os.environ[variable], cache.variables[variable]) if variable else cache.default
    path = os.path.abspath(os.path.expanduser(path))
    # A folder that does not exist yet would be made in its nearest ancestor that does.
    existing = path
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    populated = False
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        populated = next(entries, None) is not None
    refusal = _try_writing(existing)
    return {
        "name": cache.name,
        "holds": cache.holds,
        "path": path,
        "variable": variable or next(iter(cache.variables)),
        "configured": variable is not None,
        "existing": existing,
        "populated": populated,
        "error": refusal and refusal.strerror,
        "refused_as_full": refusal is not None and refusal.errno in (errno.ENOSPC, errno.EDQUOT),
        "space": measure_space(existing),
    }


def _try_writing(folder: str) -> OSError | None:
    """Only a real write meets a quota, a read-only mount or an NFS server that squashes root."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".gpuwatchd-") as file:
            file.write(bytes(4096))
    except OSError as error:
        return error
    return None
