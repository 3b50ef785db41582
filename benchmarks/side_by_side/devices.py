"""The device that a benchmark of the probes runs on. Like those benchmarks, it needs only torch."""

import torch

from gpuwatchd.worker.device import Device


def first_device() -> Device:
    """The first visible GPU, or the CPU if torch sees none."""
    if not torch.cuda.is_available():
        return Device()
    return Device("amd" if torch.version.hip else "nvidia", torch.cuda.get_device_properties(0))


def print_table(rows: "list[dict[str, object]]") -> None:
    lines = [
        list(rows[0]),
        *([f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
