"""Who is using an NVIDIA GPU or MIG instance."""

import os
from typing import Any

from gpuwatchd.host.attributes import measured, ratio
from gpuwatchd.host.nvidia.device import Device
from gpuwatchd.host.nvidia.readings import read_unreserved_use
from gpuwatchd.model.activity import Activity, GpuProcess

# The kernel gives its first PID namespace a fixed number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
# More than an idle GPU or MIG instance uses, and less than any job that matters.
_LEAST_JOB_BYTES = 256 << 20


def has_own_pid_namespace(sysroot: str) -> bool:
    try:
        return os.readlink(f"{sysroot}/proc/self/ns/pid") != _HOST_PID_NAMESPACE
    except OSError:
        return False


def read_processes(device: Device, *, confined: bool) -> tuple[GpuProcess, ...] | None:
    """A caller `confined` to a PID namespace is told nothing of the processes outside it by newer drivers."""
    computing = _listed(device, "Compute")
    if computing is None:
        return None
    drawing = _listed(device, "Graphics") or []
    if confined and not computing and not drawing and _has_a_job(device):
        # It may be our own worker's, made a moment ago.
        computing = _listed(device, "Compute")
        if not computing:
            return None
    compute_pids = {process.pid for process in computing}
    return tuple(
        GpuProcess(
            pid=process.pid,
            memory_bytes=measured(process.usedGpuMemory),
            graphics=process.pid not in compute_pids,
        )
        for process in (*computing, *(each for each in drawing if each.pid not in compute_pids))
    )


def read_activity(device: Device, card: Device, *, confined: bool) -> Activity:
    rates, memory, mode = device.get("UtilizationRates"), device.get("MemoryInfo"), card.count("ComputeMode")
    return Activity(
        utilization_ratio=ratio(rates.gpu) if rates else None,
        memory_free_bytes=measured(memory.free) if memory else None,
        exclusive=None if mode is None else mode != 0,
        # Last, so that it is the freshest.
        processes=read_processes(device, confined=confined),
    )


def _listed(device: Device, kind: str) -> list[Any] | None:
    newer, older = f"{kind}RunningProcesses_v3", f"{kind}RunningProcesses_v2"
    processes: list[Any] | None = device.get(f"{newer}|{older}")
    # Drivers 535.43 to 535.86 write longer entries than the bindings read, which makes the second PID zero.
    if processes and any(process.pid == 0 for process in processes[1:]):
        return device.get(older) or processes
    return processes


def _has_a_job(device: Device) -> bool:
    return (read_unreserved_use(device) or 0) >= _LEAST_JOB_BYTES
