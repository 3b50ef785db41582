"""Whether the process or Slurm job for which probing was paused is still running."""

import contextlib
import glob
from pathlib import Path

import psutil

from gpuwatchd.host.attributes import read_text

# Where Slurm keeps a job under cgroup v2 and v1.
_SLURM_CGROUPS = ("system.slice/*slurmstepd.scope/job_{}", "*/slurm*/uid_*/job_{}")


def process_start(pid: int) -> float | None:
    """When a running process started, in seconds after boot, which a step of the clock does not change."""
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            ticks = (read_text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()[19:20]
            return int("".join(ticks)) / 100
    return None


def slurm_job_exists(sysroot: Path, job: str) -> bool:
    """By its cgroup or, on a site that uses none, by the title of one of its step daemons."""
    if any(
        any((sysroot / "sys/fs/cgroup").glob(pattern.format(glob.escape(job)))) for pattern in _SLURM_CGROUPS
    ):
        return True
    return any(
        (read_text(f"{name.parent}/cmdline") or "").startswith(f"slurmstepd: [{job}.")
        for name in (sysroot / "proc").glob("[0-9]*/comm")
        if read_text(str(name)) == "slurmstepd"
    )
