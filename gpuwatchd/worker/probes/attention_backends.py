"""Choosing one of scaled_dot_product_attention's backends, on any torch from 2.0."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Any, Iterator

import torch

from ..errors import UnsupportedError

# The name in torch.backends.cuda's switches, in the order of torch's SDPBackend values.
_SWITCHES = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
# How torch, cuDNN and AOTriton say that a backend does not take these inputs or this GPU.
_DECLINED = re.compile(
    r"No available kernel|No viable backend|No (valid )?(execution plans?|engine configs?)"
    r"|only supports? (AMD |Ampere|MI\d|gfx)|was not enabled for build"
    r"|cuDNN Frontend error: .*\b(not supported|unsupported|only supported)",
    re.IGNORECASE,
)
# torch words every step of building a graph this way, whatever went wrong. Running one is another matter.
_NO_CUDNN_GRAPH = re.compile(r"cuDNN Frontend error|cudnnFinalize")
_CUDNN_GRAPH_RAN = re.compile(r"STATUS_EXECUTION_FAILED|cudnnBackendExecute|CUDA error")


@contextlib.contextmanager
def only_backend(backend: str | None) -> Iterator[None]:
    """Switch the other backends off, and turn this one's refusal into a skip."""
    if backend not in _SWITCHES:
        yield
        return
    flags = torch.backends.cuda
    offered = [name for name in _SWITCHES.values() if hasattr(flags, f"enable_{name}_sdp")]
    if _SWITCHES[backend] not in offered:
        raise UnsupportedError(f"torch {torch.__version__} has no {backend} backend")
    before = {name: getattr(flags, f"{name}_sdp_enabled")() for name in offered}
    try:
        _set_switches({name: name == _SWITCHES[backend] for name in offered})
        with warnings.catch_warnings():
            # A refusal comes with a warning for every backend, which would bury the worker's real output.
            warnings.simplefilter("ignore", UserWarning)
            yield
    except RuntimeError as error:
        text = str(error)
        no_graph = backend == "cudnn" and _NO_CUDNN_GRAPH.search(text) and not _CUDNN_GRAPH_RAN.search(text)
        if no_graph or _DECLINED.search(text):
            raise declined(backend) from error
        raise
    finally:
        _set_switches(before)


def declined(backend: str) -> UnsupportedError:
    return UnsupportedError(f"the {backend} backend does not take these inputs on this device")


def chosen_backend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> str | None:
    """The backend that torch picks for these arguments, if it will tell."""
    try:
        choice = int(torch._fused_sdp_choice(query, key, value, **options))
    except (AttributeError, TypeError, NotImplementedError):
        return None
    return dict(enumerate(_SWITCHES)).get(choice)


def _set_switches(states: dict[str, bool]) -> None:
    for name, enabled in states.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
