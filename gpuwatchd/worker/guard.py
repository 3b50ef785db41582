"""The worker's parent inside the environment.

The daemon's signals may reach only a container's client, and a thread cannot act while a stuck call holds the
GIL. So this process, which never imports torch, kills the worker when standard input closes and reports how
it died.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from .protocol import Channel

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_GRACE_SECONDS = 0.3


def main(request: dict[str, Any]) -> NoReturn:
    channel = Channel(os.dup(1), request["tag"])
    os.dup2(2, 1)
    # Again, because a container does not inherit the daemon's limit.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name, value in request["variables"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    guard = os.getpid()
    # The rest of standard input is for a burn's worker or the store's relay, which wait for it.
    request["orders"], orders = os.pipe() if request["task"] in ("burn", "store") else (None, None)
    worker = os.fork()
    if worker == 0:
        _be_worker(request, channel, guard)
    if orders is not None:
        os.close(request["orders"])
    status = _wait_for(worker, orders)
    _kill_orphans()
    with contextlib.suppress(OSError):
        channel.send(
            "exit", status=-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        )
    os._exit(0)


def _be_worker(request: dict[str, Any], channel: Channel, guard: int) -> NoReturn:
    status = 1
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # It may have been killed before that took effect.
        if os.getppid() != guard:
            os._exit(status)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        channel.send("forked", pid=os.getpid())
        from .session import serve

        serve(request, channel)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        # Skips torch's teardown, which is slow and can hang after a GPU fault.
        os._exit(status)


def _wait_for(worker: int, orders: int | None) -> int:
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    while True:
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return status
        ready = select.select([0, signals], [], [])[0]
        if 0 in ready:
            data = os.read(0, 4096)
            if not data:
                return _stop(worker)
            if orders is not None:
                with contextlib.suppress(BrokenPipeError):
                    os.write(orders, data)
        if signals in ready and set(os.read(signals, 4096)).intersection(_STOP_SIGNALS):
            return _stop(worker)


def _stop(worker: int) -> int:
    os.kill(worker, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return status
        time.sleep(0.01)
    os.kill(worker, signal.SIGKILL)
    return os.waitpid(worker, 0)[1]


def _kill_orphans() -> None:
    """Kill whatever the worker forked. As their subreaper we inherit those, even from other sessions."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(entry))
    return children


def _prctl(option: int, value: int) -> None:
    # A Python built without ctypes does without; the daemon still kills the process group.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
