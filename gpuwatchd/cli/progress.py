"""Progress on standard error: one live line at a terminal, a line per probe elsewhere."""

import contextlib
import dataclasses
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from gpuwatchd.cli.terminal import cell
from gpuwatchd.model.text import printable
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.process.standard_error import QueuedHandler

# How long to wait for a GPU that the daemon is probing: longer than a healthy round takes.
_GPU_WAIT_SECONDS = 300


@contextlib.contextmanager
def interactive_round(probes: Sequence[str], seed: int | None = None) -> Iterator[RoundPlan]:
    """The plan of a round that shows progress, waits for the daemon and stops its workers on a signal."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        with _progress() as on_case:
            plan = RoundPlan(probes=tuple(probes), wait_seconds=_GPU_WAIT_SECONDS, stop=stop, on_case=on_case)
            yield plan if seed is None else dataclasses.replace(plan, seed=seed)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stop.is_set():
        raise KeyboardInterrupt


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, str, str], None]]:
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True).status(cell("starting")) as status:
            yield lambda gpu, environment, case: status.update(cell(f"{gpu} in {environment}: {case}"))
        return
    # These lines, and any warnings, come from threads that must stay free to give way to a job.
    announced, handler = set(), QueuedHandler()

    def announce(gpu: str, environment: str, case: str) -> None:
        line = printable(f"{gpu} in {environment}: {case.partition('/')[0]}")
        if line not in announced:
            announced.add(line)
            handler.handle(logging.makeLogRecord({"msg": f"probing {line}"}))

    logging.getLogger().addHandler(handler)
    try:
        yield announce
    finally:
        logging.getLogger().removeHandler(handler)
        handler.flush()
