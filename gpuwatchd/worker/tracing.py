"""Running a case one operator at a time, to name the one that fails."""

from __future__ import annotations

import math
import sys
from typing import Any, Iterator

import torch

from .device import DTYPES, Device
from .errors import UnsupportedError
from .host_replay import HostReplay
from .operator_trace import trace_line

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    raise UnsupportedError(f"torch {torch.__version__} cannot trace operators") from None

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_SHOWN_TENSORS = 8


class Tracer(TorchDispatchMode):
    """A dispatch mode that prints and waits for each operator, and notes the first that fails."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._eps = {dtype: device.eps(name, gradient=True) for name, dtype in DTYPES.items()}
        self._raised: str | None = None
        self._first_wrong: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or torch imports its compiler, which takes seconds.
        return False

    def conclusion(self, outcome: str) -> str:
        return trace_line({"error": self._raised, "wrong_result": self._first_wrong}.get(outcome))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _describe(operator, [args, list(kwargs.values())])
        # Outside the timed work a probe writes NaN on purpose, and computes its references.
        checked = self._device.is_timing and self._first_wrong is None
        replay = HostReplay(operator, args, kwargs) if checked else None
        print(trace_line(name), file=sys.stderr, flush=True)
        try:
            output = operator(*args, **kwargs)
            self._device.synchronize()
        except Exception:
            self._raised = name
            raise
        if replay and replay.contradicts(output, lambda dtype: self._eps.get(dtype, math.inf)):
            self._first_wrong = name
        return output


def _describe(operator: Any, arguments: Any) -> str:
    tensors = list(_tensors_in(arguments))
    shown = [
        f"{_DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype).rpartition('.')[2]}{list(tensor.shape)}"
        for tensor in tensors[:_MAX_SHOWN_TENSORS]
    ]
    more = ["..."] if len(tensors) > len(shown) else []
    return f"{operator.overloadpacket}({', '.join(shown + more)})"


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)
