"""Timing a kernel: on the rung of its ladder that suits the device, or on one that the case names."""

from __future__ import annotations

import math
import statistics
from typing import Callable, NamedTuple

import torch

from .cases import RUNG, Case, ladder
from .checks import Reference
from .device import Device
from .errors import UnsupportedError
from .measurement import Measurement

_GPU_CALL_SECONDS = 0.02
_CPU_CALL_SECONDS = 0.004
_MEMORY_BUDGET_BYTES = 512 << 20
_WARM_UP_CALLS = 3
_BATCHES = 5
# For a comparison: many short batches, of which the fastest is the one that was least disturbed.
_RUNG_BATCHES = 12
_RUNG_SECONDS = 0.06
# A stack that has become a thousand times slower still gets one timed call at the old shape.
_SLOW_CALL_SECONDS = 0.25


class Workload(NamedTuple):
    call: Callable[[], torch.Tensor]
    flops: float
    reference: Callable[[], Reference]
    backend: str | None = None


Prepare = Callable[["dict[str, int]"], Workload]


def require_memory(needed_bytes: int) -> None:
    if needed_bytes > _MEMORY_BUDGET_BYTES:
        raise UnsupportedError(f"this shape needs more than {_MEMORY_BUDGET_BYTES >> 20} MiB")


def measure_throughput(case: Case, device: Device, prepare: Prepare, total_seconds: float) -> Measurement:
    if RUNG in case.options:
        shape, workload = case.shape, prepare(case.shape)
        seconds = _warm_up(workload, device)
        batches, total_seconds = _RUNG_BATCHES, _RUNG_SECONDS
    else:
        shape, workload, seconds = _climb(case, device, prepare)
        batches = _BATCHES
    calls = max(1, round(total_seconds / batches / seconds))
    reference = workload.reference()
    times = []
    output = None
    for _ in range(max(1, min(batches, int(_SLOW_CALL_SECONDS / seconds)))):
        # Or the next batch's output needs fresh memory, and the page faults are timed too.
        del output
        output, seconds = device.timed(lambda: _repeat(workload.call, calls))
        times.append(seconds / calls)
    assert output is not None
    typical = min(times) if RUNG in case.options else statistics.median(times)
    return Measurement(typical, workload.flops, [reference.compare(output)], shape, workload.backend)


def _climb(case: Case, device: Device, prepare: Prepare) -> tuple[dict[str, int], Workload, float]:
    limit = _GPU_CALL_SECONDS if device.is_gpu else _CPU_CALL_SECONDS
    shape, *higher = ladder(case.probe, small=not device.is_gpu)
    workload = prepare(shape)
    seconds = _warm_up(workload, device)
    for larger in higher:
        if seconds * math.prod(larger.values()) / math.prod(shape.values()) > limit:
            break
        try:
            workload, shape = prepare(larger), larger
        except UnsupportedError:
            break
        seconds = _warm_up(workload, device)
    return shape, workload, seconds


def _warm_up(workload: Workload, device: Device) -> float:
    """How long a call takes. The output's block is left poisoned, to expose a kernel that stops writing."""
    times: list[float] = []
    while len(times) < _WARM_UP_CALLS and (len(times) < 2 or times[-1] < _SLOW_CALL_SECONDS):
        output, seconds = device.timed(workload.call)
        times.append(seconds)
        output.fill_(math.nan)
        del output
    return min(times)


def _repeat(call: Callable[[], torch.Tensor], calls: int) -> torch.Tensor:
    for _ in range(calls - 1):
        call()
    return call()
