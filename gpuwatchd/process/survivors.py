"""Processes that outlived SIGKILL, as one does inside a wedged driver."""

import contextlib
import os
import time

import psutil
from msgspec import Struct


class Survivor(Struct, frozen=True):
    """A process that has not ended, identified by its PID and start time."""

    pid: int
    # Start time in ticks since boot, which tells the process from a later one with the same PID. Lock files
    # from older releases have a Unix time here.
    started: float

    def alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            return self.started in (start_ticks(self.pid), process.create_time()) and _running(process)
        except (OSError, psutil.Error):
            return False


def start_ticks(pid: int) -> int:
    """When a process started, counted from boot. psutil's time for it moves when the clock is set."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[19])


def group_members(group: int) -> list[Survivor]:
    """The processes of a process group that have not ended."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and _running(psutil.Process(pid)):
                members.append(Survivor(pid, start_ticks(pid)))
    return members


def kill_tagged(tag: str, wait: float = 1.0) -> list[Survivor]:
    """Kill the processes that have the random argument `tag`, and return those that remain."""
    deadline = time.monotonic() + wait
    tagged = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            # The name first: reading the command line of a process that is stuck in a driver can block.
            if "python" in process.name() and process.cmdline()[-1:] == [tag]:
                tagged.append(Survivor(pid, start_ticks(pid)))
                process.kill()
    while (tagged := [survivor for survivor in tagged if survivor.alive()]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return tagged


def _running(process: psutil.Process) -> bool:
    # A process shows as a zombie once its main thread ends, although another may be stuck in the driver.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
