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

# Takes a GPU, an environment and a case.
_OnCase = Callable[[str, str, str], None]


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
def _progress() -> Iterator[_OnCase]:
    """Progress and warnings come from threads that must stay free to give way to a job, so neither waits."""
    handler = QueuedHandler()
    logging.getLogger().addHandler(handler)
    try:
        with _live_line() if sys.stderr.isatty() else _line_per_probe(handler) as on_case:
            yield on_case
    finally:
        logging.getLogger().removeHandler(handler)
        handler.flush()


@contextlib.contextmanager
def _live_line() -> Iterator[_OnCase]:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("dots", cell("starting"), style="status.spinner")
    # Only rich's own thread draws it. `Status.update` would wait for a stopped terminal.
    with Live(spinner, console=Console(stderr=True), refresh_per_second=12, transient=True):
        yield lambda gpu, environment, case: spinner.update(text=cell(f"{gpu} in {environment}: {case}"))


@contextlib.contextmanager
def _line_per_probe(handler: logging.Handler) -> Iterator[_OnCase]:
    announced = set()

    def announce(gpu: str, environment: str, case: str) -> None:
        line = printable(f"{gpu} in {environment}: {case.partition('/')[0]}")
        if line not in announced:
            announced.add(line)
            handler.handle(logging.makeLogRecord({"msg": f"probing {line}"}))

    yield announce
