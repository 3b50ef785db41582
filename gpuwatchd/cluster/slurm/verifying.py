"""Makes the epilog wait, between two jobs, while the daemon runs an overdue round.

The daemon runs it, not the epilog: as its own user, with its own variables and caches. Under slurmd's bare
root account a sound environment could fail.
"""

import time
from collections.abc import Collection, Sequence

from gpuwatchd.cluster.daemon_status import daemon_status
from gpuwatchd.config.loader import Configuration
from gpuwatchd.model.records import Hold
from gpuwatchd.model.status import GpuStatus, HostStatus
from gpuwatchd.state.pauses import pause_of
from gpuwatchd.state.storage.locks import gpu_lock

# The daemon notices a released GPU in about a second. If it is not probing after this long, stop waiting.
_START_SECONDS = 5
_POLL_SECONDS = 0.5


def overdue_gpus(
    status: HostStatus, released: Sequence[Hold], remaining: Sequence[Hold], age: float
) -> set[str]:
    """The GPUs that a job has just freed, that missed a round, and that have not passed one within `age`."""
    return {
        gpu.id
        for gpu in status.gpus
        if pause_of(released, gpu) and not pause_of(remaining, gpu)
        if gpu.state in ("ready", "suspended") and gpu.waiting
        if gpu.last_passed is None or status.time - gpu.last_passed > age
    }


def wait_for_round(
    configuration: Configuration, gpus: Collection[str], since: float, deadline: float
) -> None:
    """`since` is a Unix time, and `deadline` a monotonic one."""
    last_busy = time.monotonic()
    while time.monotonic() + _POLL_SECONDS < min(deadline, last_busy + _START_SECONDS):
        time.sleep(_POLL_SECONDS)
        status = daemon_status(configuration)
        # The daemon may go straight on to the full level, which is not worth waiting for.
        if all(_has_passed(gpu, since) for gpu in status.gpus if gpu.id in gpus):
            return
        if any(_is_being_probed(configuration, gpu) for gpu in gpus):
            last_busy = time.monotonic()
        elif probed_since(status, gpus, since) == set(gpus):
            return


def _has_passed(gpu: GpuStatus, since: float) -> bool:
    return gpu.missing_evidence is None and (gpu.last_passed or 0) > since


def probed_since(status: HostStatus, gpus: Collection[str], since: float) -> set[str]:
    return {
        gpu.id for gpu in status.gpus if gpu.id in gpus and not gpu.waiting and (gpu.last_probed or 0) > since
    }


def _is_being_probed(configuration: Configuration, gpu: str) -> bool:
    lock = gpu_lock(configuration.state_dir, gpu)
    free = lock.try_acquire()
    lock.release()
    return not free
