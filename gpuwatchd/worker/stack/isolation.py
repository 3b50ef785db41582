"""Running one part of an inspection in a fork: a driver may abort it, and a dead file server may hang it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
from typing import Any, Callable, NoReturn


class PartError(Exception):
    """The part gave no answer."""


def run_apart(part: Callable[[], Any], seconds: float) -> Any:
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        _answer(part, writing)
    os.close(writing)
    try:
        line = _read_line(reading, seconds)
    finally:
        os.close(reading)
    # Neither a late nor an answered child is waited for: it may be stuck in the kernel. The guard reaps it.
    if line is None:
        os.kill(child, signal.SIGKILL)
        raise PartError(f"no answer within {seconds:g} s")
    if not line.endswith(b"\n"):
        status = os.waitpid(child, 0)[1]
        if os.WIFSIGNALED(status):
            raise PartError(f"its process died of signal {os.WTERMSIG(status)}")
        raise PartError(f"its process exited with status {os.WEXITSTATUS(status)}")
    answer = json.loads(line)
    if "error" in answer:
        raise PartError(answer["error"])
    return answer["value"]


def _answer(part: Callable[[], Any], descriptor: int) -> NoReturn:
    try:
        try:
            text = json.dumps({"value": part()}, ensure_ascii=False, allow_nan=False)
        except Exception as error:
            text = json.dumps({"error": f"{type(error).__name__}: {error}"[:500]}, ensure_ascii=False)
        with contextlib.suppress(OSError), open(descriptor, "wb") as pipe:
            # A path that is not UTF-8 holds lone surrogates, which would void the whole message.
            pipe.write(text.encode(errors="replace") + b"\n")
    finally:
        os._exit(0)


def _read_line(descriptor: int, seconds: float) -> bytes | None:
    deadline = time.monotonic() + seconds
    line = b""
    while not line.endswith(b"\n"):
        if not select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
            return None
        data = os.read(descriptor, 65536)
        if not data:
            break
        line += data
    return line
