"""Matrix products: exact ones checked bit for bit, random ones within a bound, and throughput."""

from __future__ import annotations

import math
import statistics
from functools import partial
from typing import Callable, NamedTuple

import torch

from ..cases import THROUGHPUT, Case
from ..checks import Reference, bad_element, bits, first_true, largest, scrub, to_host
from ..device import DTYPES, Device
from ..inputs import Inputs
from ..measurement import Comparison, Measurement
from ..throughput import Workload, measure_throughput, require_memory

EXACT_REPEATS = 16
# The largest sum of |a||b| that stays exact in any order of summation. For fp32 that includes under TF32.
_EXACT_SUM = {"fp32": 2048, "fp16": 2048, "bf16": 256}
_FP32_EPS = 2.0**-23
_GPU_THROUGHPUT_SECONDS = 0.15
_CPU_THROUGHPUT_SECONDS = 0.05


class _Operands(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor
    bias: torch.Tensor | None = None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> _Operands:
        return _Operands(
            change(self.left), change(self.right), None if self.bias is None else change(self.bias)
        )

    def multiply(self) -> torch.Tensor:
        if self.bias is None:
            return torch.matmul(self.left, self.right)
        return torch.addmm(self.bias, self.left, self.right)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def flops(self) -> float:
        return 2.0 * self.left.numel() * self.right.shape[-1]


def run(case: Case, device: Device, seed: int) -> Measurement:
    inputs = Inputs(seed, case.key, DTYPES[case.dtype])
    if case.variant == THROUGHPUT:
        seconds = _GPU_THROUGHPUT_SECONDS if device.is_gpu else _CPU_THROUGHPUT_SECONDS
        return measure_throughput(case, device, partial(_tiled_square, case, device, inputs), seconds)
    if case.variant.startswith("exact"):
        return _exact(case, device, inputs)
    return _random(case, device, inputs)


def _draw_operands(case: Case, draw: Callable[..., torch.Tensor]) -> _Operands:
    m, n, k = (case.shape[side] for side in "mnk")
    if case.variant.endswith("transposed"):
        return _Operands(draw(k, m).t(), draw(n, k).t())
    if case.variant.endswith("batched"):
        return _Operands(draw(case.shape["batch"], m, k), draw(case.shape["batch"], k, n))
    if case.variant.endswith("bias"):
        # Laid out as in a Linear layer.
        return _Operands(draw(m, k), draw(n, k).t(), draw(n))
    return _Operands(draw(m, k), draw(k, n))


def _multiply_once(operands: _Operands, device: Device) -> tuple[torch.Tensor, float]:
    device.poison(operands.output_shape, operands.left.dtype)
    return device.timed(operands.multiply)


def _multiply_exactly(operands: _Operands, device: Device) -> tuple[torch.Tensor, float]:
    output, seconds = _multiply_once(operands, device)
    return device.without_residue(output), seconds


def _exact(case: Case, device: Device, inputs: Inputs) -> Measurement:
    magnitude = int(math.sqrt(_EXACT_SUM[case.dtype] / (case.shape["k"] + 1)))
    host = _draw_operands(case, partial(inputs.nonzero_integers, largest=magnitude))
    operands = host.map(device.put)
    first, seconds = _multiply_exactly(operands, device)
    times = [seconds]
    comparison = _verify_exactly(first, host.map(to_host), inputs)
    while len(times) < EXACT_REPEATS and not comparison.mismatch:
        output, seconds = _multiply_exactly(operands, device)
        if not torch.equal(bits(output), bits(first)):
            index = first_true((bits(output) != bits(first)).cpu())
            comparison = _inexact(output, index, first[index].item(), repeat=len(times))
        times.append(seconds)
        scrub(output)
    scrub(first)
    return Measurement(statistics.median(times), host.flops, [comparison])


def _verify_exactly(output: torch.Tensor, host: _Operands, inputs: Inputs) -> Comparison:
    """Freivalds' check, without any matrix product: a fault in that operator cannot cancel itself."""
    values = to_host(output)
    # All positive, so that one wrong element always changes its row's sum.
    weights = inputs.indices(values.shape[-1], below=1 << 20).double() + 1
    bias = torch.zeros_like(weights) if host.bias is None else host.bias
    expected_sums = (host.left * (host.right * weights).sum(-1).unsqueeze(-2)).sum(-1) + (
        bias * weights
    ).sum()
    # Between integers every sum is exact in float64. A fraction could be small enough to round away.
    bad_rows = ((values * weights).sum(-1) != expected_sums) | (values != values.round()).any(-1)
    if not bad_rows.any():
        return Comparison("output", 0.0, 0.0)
    row = first_true(bad_rows)
    expected_row = (host.left[row].unsqueeze(-1) * host.right[row[:-1]]).sum(0) + bias
    column = first_true(values[row] != expected_row)
    return _inexact(output, row + column, expected_row[column].item(), repeat=0)


def _inexact(output: torch.Tensor, index: tuple[int, ...], expected: float, repeat: int) -> Comparison:
    mismatch = {**bad_element("output", output, index, expected), "repeat": repeat}
    return Comparison("output", abs(output[index].item() - expected), 0.0, mismatch)


def _reference(host: _Operands, case: Case, device: Device) -> Reference:
    values = host.map(to_host).multiply()
    # Here the plain formula is the operator under test, so its error is modelled instead:
    # k roundings of an fp32 accumulator add up like a random walk.
    typical = math.sqrt(host.left.shape[-1])
    plain_error = _FP32_EPS * typical / 4 * max(largest(values), typical)
    return Reference(
        "output",
        values,
        eps=device.eps(case.dtype),
        plain_error=plain_error,
        gpu=device.is_gpu,
        least_scale=typical,
    )


def _random(case: Case, device: Device, inputs: Inputs) -> Measurement:
    host = _draw_operands(case, inputs.normal)
    reference = _reference(host, case, device)
    operands = host.map(device.put)
    comparisons = []
    # The first call loads the kernel, so the second one's time is reported.
    for _ in range(2):
        output, seconds = _multiply_once(operands, device)
        comparisons.append(reference.compare(output))
        scrub(output)
    return Measurement(seconds, host.flops, comparisons)


def _tiled_square(case: Case, device: Device, inputs: Inputs, shape: dict[str, int]) -> Workload:
    """Dense operands that repeat a band of rows and one of columns, so that the reference stays small."""
    size = shape["m"]
    # Two operands, the output, and room for checking it.
    require_memory(4 * size * size * torch.finfo(DTYPES[case.dtype]).bits // 8)
    band = min(size, 128)
    host = _Operands(inputs.normal(band, size), inputs.normal(size, band))
    tiles = size // band
    left, right = device.put(host.left).repeat(tiles, 1), device.put(host.right).repeat(1, tiles)
    return Workload(
        partial(torch.matmul, left, right), 2.0 * size**3, partial(_reference, host, case, device)
    )
