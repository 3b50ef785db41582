"""`gpuwatchd selftest`: provoke failures in a worker, and print whether each was caught."""

import argparse
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from gpuwatchd.cli.options import duration, environment_options, general_options, gpu_option, overrides_of
from gpuwatchd.cli.output import DEGRADED, OK, UNKNOWN, print_json
from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.cli.terminal import Cell, Terminal, cell
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.engine.one_off import observed_engine
from gpuwatchd.model.records import Condition
from gpuwatchd.model.text import printable
from gpuwatchd.selftest.provocations import Catch, Detection
from gpuwatchd.selftest.run import gpus_to_test, raise_test_condition, selftest

_STYLES: dict[Catch, str] = {
    "caught": "green",
    "missed": "bold red",
    "unsupported": "cyan",
    "not_run": "magenta",
}
_LINE_CHARACTERS = 300


def add_options(parser: argparse.ArgumentParser) -> None:
    general_options(parser)
    gpu_option(parser, "use this GPU")
    parser.add_argument(
        "--alert", action="store_true", help="also raise a test condition, to watch an alert arrive"
    )
    parser.add_argument(
        "--alert-for",
        metavar="DURATION",
        type=duration,
        default=Duration(600),
        help="how long it holds; default 10m",
    )
    environment_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    with interactive_round(()) as plan, observed_engine(configuration) as engine:
        gpus = gpus_to_test(engine, arguments.gpu)
        detections = selftest(engine, gpus, plan)
        wanted = arguments.alert and not plan.stop.is_set()
        alert = raise_test_condition(engine, gpus[0], arguments.alert_for) if wanted else None
    statuses = {detection.status for detection in detections}
    # Never FAILED: a self-test is no reason to drain a node.
    status = DEGRADED if "missed" in statuses else UNKNOWN if "not_run" in statuses else OK
    if arguments.json:
        print_json(passed=status == OK, detections=detections, alert=alert)
    else:
        _print_selftest(detections, alert, arguments.alert_for)
    return status


def _print_selftest(detections: Sequence[Detection], alert: Condition | None, alert_for: Duration) -> None:
    terminal = Terminal()
    for (gpu, environment), group in groupby(detections, lambda each: (each.gpu, each.environment)):
        terminal.line(cell(f"{gpu} in {environment}", "bold"))
        last_note = None
        for detection in group:
            _print_detection(terminal, detection, with_note=detection.note != last_note)
            last_note = detection.note
        terminal.line()
    counts = Counter(detection.status for detection in detections)
    counter = ", ".join(f"{counts[status]} {_words(status)}" for status in _STYLES if counts[status])
    terminal.line(f"{counter}. None of this counts against a GPU's health.")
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
