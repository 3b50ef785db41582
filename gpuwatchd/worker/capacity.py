"""How much memory there is to spare, and how much of it unattended work may take."""

from __future__ import annotations

import contextlib
from pathlib import Path

from .device import Device

# The host's memory is everybody's, and running out of it kills jobs.
_HOST_SHARE = 0.25
_GPU_SHARE = 0.9
_UNATTENDED_BYTES = 2 << 30
# For the kernels and workspaces that a case has yet to load, and for gaps between torch's blocks.
_MARGIN_BYTES = 128 << 20
# The small shapes run even beside a context that takes nearly all, as one that loads every kernel does.
_LEAST_BUDGET_BYTES = 256 << 20
# The context is taken to be this large where it cannot be measured.
_USUAL_CONTEXT_BYTES = 768 << 20
# In cgroup v2 and v1: the folder, its files for the limit and the use, and the statistic of droppable cache.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def host_available_bytes() -> int:
    kib = _table(Path("/proc/meminfo"))
    available = kib.get("MemAvailable:", kib["MemFree:"]) << 10
    # A container's limit, which /proc/meminfo does not show.
    for folder, *files, cache in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int(Path(folder, name).read_text()) for name in files)
            droppable = _table(Path(folder, "memory.stat")).get(cache, 0)
            available = min(available, max(limit - used + droppable, 0))
    return available


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def spare_bytes(device: Device) -> int:
    """Most of the device's free memory."""
    of_host = int(host_available_bytes() * _HOST_SHARE)
    if not device.is_gpu:
        return of_host
    properties = device.module.get_device_properties(0)
    free = (
        device.module.mem_get_info(0)[0]
        if hasattr(device.module, "mem_get_info")
        else properties.total_memory
    )
    spare = int(free * _GPU_SHARE)
    return min(spare, of_host) if getattr(properties, "is_integrated", False) else spare


def budget_bytes(device: Device) -> int:
    """What a case's tensors may take, so that the whole worker stays within 2 GiB of a GPU."""
    context = context_bytes(device) if device.is_gpu else 0
    return max(_UNATTENDED_BYTES - _MARGIN_BYTES - context, _LEAST_BUDGET_BYTES)


def footprint_bytes(device: Device) -> int | None:
    """The most that the worker has held of a GPU during this case: tensors, torch's cache and the context."""
    return device.module.max_memory_reserved(0) + context_bytes(device) if device.is_gpu else None


def context_bytes(device: Device) -> int:
    """What the worker holds beside torch's blocks. It grows as libraries load their kernels."""
    # An integrated GPU's free memory is the host's, which moves with everything else.
    shared = getattr(device.module.get_device_properties(0), "is_integrated", False)
    if device.free_before is None or shared or not hasattr(device.module, "mem_get_info"):
        return _USUAL_CONTEXT_BYTES
    free, total = device.module.mem_get_info(0)
    measured: int = min(device.free_before, total) - free - device.module.memory_reserved(0)
    return measured if measured > 0 else _USUAL_CONTEXT_BYTES
