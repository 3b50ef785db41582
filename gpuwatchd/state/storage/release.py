"""Waiting until every gpuwatchd has let go of a paused GPU or driver."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.locks import (
    Lock,
    driver_lock,
    every_gpu_lock,
    gpu_lock,
    inspection_lock,
    is_any_gpu_locked,
)

_RETRY_SECONDS = 0.02
_STILL_HELD = "gpuwatchd has not let go"


def wait_until_released(folder: Path, gpus: Sequence[str] | None, *, driver: bool, timeout: float) -> None:
    """Wait until no worker is on `gpus` (None means all) and, with `driver`, until the drivers are closed.

    The pause must be stored first, because whoever takes one of these locks checks for pauses afterwards.
    """
    deadline = time.monotonic() + timeout
    locks = every_gpu_lock(folder) if gpus is None else [gpu_lock(folder, gpu) for gpu in gpus]
    locks += [inspection_lock(folder), *([driver_lock(folder)] if driver else [])]
    obstacles: list[Callable[[], str | None]] = [partial(_obstacle, lock) for lock in locks]
    if gpus is None:
        obstacles.append(lambda: _STILL_HELD if is_any_gpu_locked(folder) else None)
    for obstacle in obstacles:
        while reason := obstacle():
            if time.monotonic() > deadline:
                raise UsageError(
                    f"the pause is in place, but {reason} after {timeout:g}s; do not unload the driver yet"
                )
            time.sleep(_RETRY_SECONDS)


def _obstacle(lock: Lock) -> str | None:
    if not lock.try_acquire():
        return _STILL_HELD
    survivors = lock.survivors()
    lock.release()
    return f"process {survivors[0].pid} is stuck in the driver" if survivors else None
