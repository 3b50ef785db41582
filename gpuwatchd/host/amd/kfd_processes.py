"""Which processes compute on which AMD GPU.

Opening /dev/kfd registers a process with every GPU, so only its memory and queues say which it uses.
"""

import os
from collections.abc import Collection

from msgspec import Struct

from gpuwatchd.host.attributes import list_folder, parse_int, read_int
from gpuwatchd.model.activity import GpuProcess


class KfdProcess(Struct, frozen=True, kw_only=True):
    """A process that has /dev/kfd open, and what it uses on each GPU."""

    pid: int
    # By KFD's GPU id; None where the file could not be read.
    vram_bytes: dict[int, int | None]
    # The ids of the GPUs on which it has memory or a queue.
    held: frozenset[int]


def read_processes(sysroot: str) -> list[KfdProcess] | None:
    """None if the kernel does not say, as before Linux 5.8."""
    folder = f"{sysroot}/sys/class/kfd/kfd/proc"
    try:
        pids = sorted(filter(None, map(parse_int, os.listdir(folder))))
    except OSError:
        return None
    processes = []
    for pid in pids:
        path = f"{folder}/{pid}"
        names = list_folder(path)
        gpu_ids = (parse_int(name.removeprefix("vram_")) for name in names if name.startswith("vram_"))
        vram = {gpu_id: read_int(f"{path}/vram_{gpu_id}") for gpu_id in gpu_ids if gpu_id}
        queues = {read_int(f"{path}/queues/{queue}/gpuid") for queue in list_folder(f"{path}/queues")}
        if not os.path.isdir(path):
            continue
        if not vram and "queues" not in names:
            return None
        held = frozenset((*(gpu_id for gpu_id, size in vram.items() if size != 0), *filter(None, queues)))
        processes.append(KfdProcess(pid=pid, vram_bytes=vram, held=held))
    return processes


def users_of(
    gpu_ids: Collection[int | None], processes: list[KfdProcess] | None
) -> tuple[GpuProcess, ...] | None:
    """The processes on any of these GPUs, where None stands for one whose id is not known."""
    if processes is None:
        return None
    users = []
    for process in processes:
        if process.held and None in gpu_ids:
            return None
        if not process.held.isdisjoint(gpu_ids):
            sizes = [size for key, size in process.vram_bytes.items() if key in gpu_ids and size is not None]
            users.append(GpuProcess(pid=process.pid, memory_bytes=sum(sizes) if sizes else None))
    return tuple(users)
