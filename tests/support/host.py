"""Shortcuts for reading a sample."""

import time

import psutil

# Not part of the repository; the tests that need it skip without it.
from tests.support.lab import REPOSITORY

CAPTURES = REPOSITORY.parent / "shared/sysfs"
# Long enough for a loaded machine to answer, short enough to wait out.
HANG_TIMEOUT = 1


def states(sample):
    return {gpu.id: gpu.state for gpu in sample.gpus}


def gpu_of(sample, gpu_id):
    return next(gpu for gpu in sample.gpus if gpu.id == gpu_id)


def collector(sample, name):
    return next((status for status in sample.collectors if status.name == name), None)


def samplers():
    running = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running if "gpuwatchd.host.sampler" in " ".join(child.cmdline())]


def eventually(read, accept=bool):
    deadline = time.monotonic() + 60
    while not accept(value := read()):
        assert time.monotonic() < deadline, value
        time.sleep(0.05)
    return value


def known_activity(monitor, gpu_id):
    """A loaded machine can miss the deadline, for which the right answer is "unknown"."""
    return eventually(lambda: monitor.activity(gpu_id), lambda activity: activity != type(activity)())
