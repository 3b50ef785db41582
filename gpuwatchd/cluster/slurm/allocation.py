"""Which GPUs a job may have been given.

SLURM_JOB_GPUS has indices into Slurm's list of the node's GPUs. That list is in the order of gres.conf, of
the device files or of the bus, depending on how it was made, and nothing tells a prolog which. So the GPUs
of all three orders are included: an extra GPU is only probed later, but a missed one could be probed just
as a job starts on it.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuwatchd.cluster.slurm.gres import gpu_files
from gpuwatchd.host.vendors import all_vendors, vendor_named
from gpuwatchd.model.gpu import Gpu


def has_gpus(variables: Mapping[str, str]) -> bool:
    return bool(variables.get("SLURM_JOB_GPUS")) or any(_visibility_values(variables))


def job_gpus(gpus: Sequence[Gpu], variables: Mapping[str, str], sysroot: Path) -> list[Gpu] | None:
    """The GPUs that the job may have been given, or None if they could be any."""
    named = _by_uuid(gpus, variables) or _by_number(gpus, variables, sysroot)
    return [gpu for gpu in gpus if gpu.id in named or gpu.parent in named] or None


def _visibility_values(variables: Mapping[str, str]) -> list[str]:
    return [variables.get(vendor.visibility.variable, "") for vendor in all_vendors()]


def _by_uuid(gpus: Sequence[Gpu], variables: Mapping[str, str]) -> set[str]:
    """Slurm names MIG instances by UUID, and other GPUs too if it is configured to."""
    names = {word.lower() for value in _visibility_values(variables) for word in value.split(",") if word}
    known = {gpu.uuid.lower(): gpu for gpu in gpus if gpu.uuid}
    if not names <= known.keys():
        return set()
    return {gpu.id for gpu in gpus if gpu.uuid and gpu.uuid.lower() in names}


def _by_number(gpus: Sequence[Gpu], variables: Mapping[str, str], sysroot: Path) -> set[str]:
    text = variables.get("SLURM_JOB_GPUS", "")
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text) or not variables.get("SLURM_CONF"):
        return set()
    files = gpu_files(
        Path(variables["SLURM_CONF"]).with_name("gres.conf"), variables.get("SLURMD_NODENAME", "")
    )
    if files is None or any(gpu.parent for gpu in gpus):
        return set()
    by_file = {file: gpu for gpu in gpus if (file := _device_file(gpu, sysroot))}
    listed = [by_file[file] for file in files or by_file if file in by_file]
    numbers = [int(word) for word in text.split(",")]
    if len(listed) != len(files or gpus) or max(numbers) >= len(listed) or not _alike_and_working(listed):
        return set()
    orders = (
        listed,
        [by_file[file] for file in sorted(files or by_file, key=lambda file: (len(file), file))],
        sorted(listed, key=lambda gpu: gpu.id),
    )
    # A job that no cgroup confines hands the numbers to its runtime as they are.
    unconfined = {gpu.id for gpu in gpus if gpu.index in numbers}
    return {order[number].id for order in orders for number in numbers} | unconfined


def _alike_and_working(gpus: Sequence[Gpu]) -> bool:
    """CUDA puts the faster of two models first, and a GPU that is gone may have shifted the others."""
    return len({gpu.name for gpu in gpus}) == 1 and all(gpu.state in ("ready", "suspended") for gpu in gpus)


def _device_file(gpu: Gpu, sysroot: Path) -> str | None:
    return None if gpu.vendor == "cpu" else vendor_named(gpu.vendor).gres_file(str(sysroot), gpu)
