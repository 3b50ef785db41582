"""Waiting until every gpuwatchd has let go of a paused GPU or driver."""

import time
from collections.abc import Sequence
from pathlib import Path

from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.locks import driver_lock, every_gpu_lock, gpu_lock, inspection_lock

_RETRY_SECONDS = 0.02


def wait_until_released(folder: Path, gpus: Sequence[str] | None, *, driver: bool, timeout: float) -> None:
    """Wait until no worker is on `gpus` (None means all) and, with `driver`, until the drivers are closed.

    The pause must be stored first, because whoever takes one of these locks checks for pauses afterwards.
    """
    deadline = time.monotonic() + timeout
    locks = every_gpu_lock(folder) if gpus is None else [gpu_lock(folder, gpu) for gpu in gpus]
    for lock in [*locks, inspection_lock(folder), *([driver_lock(folder)] if driver else [])]:
        while True:
            acquired = lock.try_acquire()
            survivors = lock.survivors() if acquired else []
            lock.release()
            if acquired and not survivors:
                break
            if time.monotonic() > deadline:
                who = (
                    f"process {survivors[0].pid} is stuck in the driver"
                    if survivors
                    else "gpuwatchd has not let go"
                )
                raise UsageError(
                    f"the pause is in place, but {who} after {timeout:g}s; do not unload the driver yet"
                )
            time.sleep(_RETRY_SECONDS)
