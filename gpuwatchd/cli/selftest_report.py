"""A self-test for people: for each failure, whether it was caught and what the worker printed."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from gpuwatchd.cli.terminal import Cell, Terminal, cell
from gpuwatchd.config.durations import Duration
from gpuwatchd.model.records import Condition
from gpuwatchd.model.text import printable
from gpuwatchd.rounds.selftest.provocations import Catch, Detection

_STYLES: dict[Catch, str] = {
    "caught": "green",
    "missed": "bold red",
    "unsupported": "cyan",
    "not_run": "magenta",
}
_LINE_CHARACTERS = 300


def print_selftest(detections: Sequence[Detection], alert: Condition | None, alert_for: Duration) -> None:
    terminal = Terminal()
    for (gpu, environment), group in groupby(detections, lambda each: (each.gpu, each.environment)):
        terminal.line(cell(f"{gpu} in {environment}", "bold"))
        last_note = None
        for detection in group:
            _print_detection(terminal, detection, with_note=detection.note != last_note)
            last_note = detection.note
        terminal.line()
    counts = Counter(detection.status for detection in detections)
    tally = ", ".join(f"{counts[status]} {_words(status)}" for status in _STYLES if counts[status])
    terminal.line(f"{tally}. None of this counts against a GPU's health.")
    if alert:
        terminal.line(
            f"The condition selftest holds on {alert.gpu} for {alert_for}, and the daemon exports it. "
            "`gpuwatchd clear --cause selftest` ends it sooner."
        )


def _print_detection(terminal: Terminal, detection: Detection, *, with_note: bool) -> None:
    verdict = [f"-> {detection.outcome}, {detection.cause}"] if detection.cause else []
    terminal.line(
        cell(_words(detection.status).upper(), _STYLES[detection.status]), detection.description, *verdict
    )
    # `Cell` keeps the indentation, which `cell` would strip.
    for line in detection.printed:
        terminal.line(Cell("    |", "dim"), printable(line, _LINE_CHARACTERS))
    if detection.note and with_note:
        terminal.line(Cell("   "), f"({detection.note})")


def _words(status: str) -> str:
    return status.replace("_", " ")
