"""The two usual ways to check a GPU's numbers. Each looks at every output of a call on normal values."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch

from gpuwatchd.worker.device import DTYPES, Device
from gpuwatchd.worker.formats import FORMATS
from gpuwatchd.worker.probes.gemm_formats import Multiply, operand_dtype

CALLS = 8
# As burn-in tools set it.
REPEAT_TOLERANCE = 0.001


class Task(NamedTuple):
    call: Callable[[], torch.Tensor]
    expected: torch.Tensor
    # The relative and the absolute tolerance: a small multiple of what a sound device needs.
    tolerances: tuple[float, float]
    flops: float


def product_task(name: str, multiply: Multiply, side: int, device: Device) -> Task:
    dtype = operand_dtype(name, device)
    scale = 1 if dtype.is_floating_point else 20
    left, right = ((torch.randn(side, side, dtype=torch.float64) * scale).to(dtype) for _ in range(2))
    on_device = device.put(left), device.put(right).t()
    eps = device.eps(name) * (2 if FORMATS[device.precision(name)].digits < 20 else 32)
    expected = device.put(left.double() @ right.double().t())
    return Task(lambda: multiply(*on_device), expected, (eps, 2 * eps * math.sqrt(side)), 2.0 * side**3)


def attention_task(name: str, device: Device) -> Task:
    operands = [torch.randn(4, 4, 128, 64).to(DTYPES[name]) for _ in range(3)]
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = device.put(attend(*(each.double() for each in operands), is_causal=True))
    on_device = [device.put(each) for each in operands]
    eps = 2 * max(device.eps(name), 1e-5)
    return Task(lambda: attend(*on_device, is_causal=True), expected, (eps, eps), 0.0)


def allclose_objects(task: Task) -> bool:
    return not all(
        torch.allclose(task.call().double(), task.expected, *task.tolerances) for _ in range(CALLS)
    )


def repeats_object(task: Task) -> bool:
    first = task.call().double()
    return any(not (task.call().double() - first).abs().max() <= REPEAT_TOLERANCE for _ in range(CALLS - 1))
