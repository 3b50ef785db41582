"""Who is using a GPU right now."""

from msgspec import Struct

# Every worker's command line contains this and a random suffix. Unlike a PID, it is the same on both sides of
# a container boundary.
WORKER_TAG_PREFIX = "gpuwatchd-worker-"


class GpuProcess(Struct, frozen=True, kw_only=True):
    """A process that has a GPU open."""

    pid: int
    # False when the PID is not in our /proc, as when gpuwatchd itself is in a container.
    visible: bool = True
    user: str | None = None
    memory_bytes: int | None = None
    slurm_job: str | None = None
    # A display server or another process that only draws.
    graphics: bool = False
    # The command-line argument that starts with WORKER_TAG_PREFIX.
    worker_tag: str | None = None


class Activity(Struct, frozen=True, kw_only=True):
    """How a GPU is being used at one moment. Each field is None where it could not be read."""

    processes: tuple[GpuProcess, ...] | None = None
    utilization_ratio: float | None = None
    memory_free_bytes: int | None = None
    # Only one process, or none, may hold a context.
    exclusive: bool | None = None
