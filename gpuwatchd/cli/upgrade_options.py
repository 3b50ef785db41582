"""The options of `snapshot`, `compare` and `baseline`."""

import argparse
import math
from collections.abc import Callable

from gpuwatchd.cli.options import duration, environment_options, gpu_option, positive
from gpuwatchd.config.durations import Duration


def add_upgrade_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    _snapshot_options(
        command(
            "snapshot",
            "record the stack, the full level's results and timings",
            "Exit status: 0 stored, 1 stored but a GPU could not be measured, 3 could not run.",
        )
    )
    verdicts = "Exit status: 0 same or improved, 1 inconclusive, 2 regressed, 3 could not run."
    _compare_options(command("compare", "say whether an upgrade made things better or worse", verdicts))
    _baseline_options(command("baseline", "show or accept the daemon's own comparisons", verdicts))


def _snapshot_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="what to call the snapshot")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="list the stored snapshots")
    action.add_argument("--show", action="store_true", help="show NAME or a file; with --output, export it")
    action.add_argument("--delete", action="store_true", help="delete NAME")
    parser.add_argument("--output", metavar="FILE", help="also write it to this file")
    parser.add_argument("--replace", action="store_true", help="replace a snapshot or file of that name")
    _measuring_options(parser)


def _compare_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", nargs="?", help="a snapshot's name or file")
    parser.add_argument("after", metavar="AFTER", nargs="?", help="another; by default a fresh run")
    parser.add_argument("--save", metavar="NAME", help="keep the fresh run as a snapshot")
    parser.add_argument("--replace", action="store_true", help="with --save, replace a snapshot of that name")
    parser.add_argument(
        "--threshold",
        metavar="PERCENT",
        type=_percent,
        help="the smallest change of speed that counts; default 5%%",
    )
    _report_options(parser)
    _measuring_options(parser)


def _baseline_options(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--show", action="store_true", help="the whole of the latest comparisons")
    action.add_argument("--accept", action="store_true", help="make the newest measurement the baseline")
    gpu_option(parser, "only this GPU")
    parser.add_argument(
        "--environment",
        metavar="NAME",
        dest="names",
        action="append",
        help="only this environment (repeatable)",
    )
    parser.add_argument(
        "--reason", metavar="TEXT", help="why it is accepted; kept in the history with your name"
    )
    _report_options(parser)


def _report_options(parser: argparse.ArgumentParser) -> None:
    for option, kind in (("--markdown", "Markdown for a ticket"), ("--html", "a report with a plot")):
        parser.add_argument(
            option,
            metavar="FILE",
            nargs="?",
            const="-",
            help=f"write {kind}; without FILE, to standard output",
        )


def _measuring_options(parser: argparse.ArgumentParser) -> None:
    gpu_option(parser, "only this GPU")
    parser.add_argument("--probe", metavar="NAME", action="append", help="only this probe (repeatable)")
    parser.add_argument("--workers", metavar="N", type=positive, help="fresh processes to time; default 12")
    parser.add_argument("--wait", metavar="DURATION", type=_patience, help="for a busy GPU; default 5m")
    environment_options(parser)


def _patience(text: str) -> Duration:
    return Duration(0) if text.strip() in ("0", "0s") else duration(text)


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    # 0.05 may mean 5% or a twentieth of one.
    if not (0 if text.strip().endswith("%") else 0.99) < value < 100:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a percentage under 100; write it like 5%")
    return value / 100
