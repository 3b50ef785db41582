"""The gemm probe's throughput beside a bare torch.matmul loop of the same shape, in turns.

The target for verified work, with its warm-ups and all checking, is 0.9 of the bare loop, and for the speed
that the probe reports 0.97. It runs on the first GPU that torch sees, or on the CPU.
"""

from __future__ import annotations

import statistics
import time

import torch

from benchmarks.side_by_side.devices import first_device, print_table
from gpuwatchd.worker.cases import cases_of
from gpuwatchd.worker.device import DTYPES, Device
from gpuwatchd.worker.session import run_case

PAIRS = 41
BARE_SECONDS = 0.1


def bare_loop(size: int, dtype: torch.dtype, calls: int, device: Device) -> float:
    left, right = (torch.randn(size, size, device=device.handle).to(dtype) for _ in range(2))

    def loop(count: int) -> None:
        for _ in range(count):
            torch.matmul(left, right)

    loop(3)
    return 2 * size**3 * calls / device.timed(lambda: loop(calls))[1]


def measure(device: Device, pairs: int = PAIRS) -> list[dict[str, object]]:
    """For each dtype: medians of ratios to the bare loop, and the verified share of all its cases."""
    rows: list[dict[str, object]] = []
    cases = cases_of("gemm", small=not device.is_gpu)
    for case in (case for case in cases if case.is_throughput):
        ratios = []
        for seed in range(pairs):
            started = time.perf_counter()
            result = run_case(case, device, seed)
            on_the_clock = time.perf_counter() - started
            if result["outcome"] == "pass":
                calls = max(1, round(BARE_SECONDS / result["seconds"]))
                bare = bare_loop(result["shape"]["m"], DTYPES[case.dtype], calls, device)
                verified = (
                    result["flops_verified"] / each for each in (result["device_seconds"], on_the_clock)
                )
                ratios.append([rate / bare for rate in (result["flops_per_second"], *verified)])
        if ratios:
            results = [run_case(each, device, 0) for each in cases if each.dtype == case.dtype]
            verified, executed = (
                sum(each.get(f"flops_{kind}", 0) for each in results) for kind in ("verified", "executed")
            )
            names = ("Reported", "Verified, with checking", "The same with the host's set-up")
            medians = dict(zip(names, map(statistics.median, zip(*ratios))))
            rows.append({"Format": case.dtype, **medians, "Share verified": verified / executed})
    return rows


if __name__ == "__main__":
    print_table(measure(first_device()))
