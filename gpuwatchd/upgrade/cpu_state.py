"""How fast and how crowded a machine is while its CPU is timed."""

import os
import time

import psutil

_CONTROL_STEPS = 40_000
_CONTROL_REPEATS = 15


def control_seconds() -> float:
    """The time of a fixed loop that no environment affects. Like a worker, it takes the best run."""
    times = []
    for _ in range(_CONTROL_REPEATS):
        start = time.perf_counter()
        sum(step * step for step in range(_CONTROL_STEPS))
        times.append(time.perf_counter() - start)
    return min(times)


class OtherWork:
    """Measures how many cores other processes keep busy, from its creation on.

    This process and its finished children do not count.
    """

    def __init__(self) -> None:
        self._began, self._seconds = time.monotonic(), _others_seconds()

    def cores(self) -> float:
        return max(0.0, (_others_seconds() - self._seconds) / (time.monotonic() - self._began))


def _others_seconds() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4])
