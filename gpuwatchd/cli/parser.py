"""The command line."""

import argparse
import functools
from typing import Any, NoReturn

from gpuwatchd import __version__
from gpuwatchd.cli.options import duration, environment_options, gpu_option, positive
from gpuwatchd.cli.service_options import add_service_commands
from gpuwatchd.cli.slurm_options import add_slurm_commands
from gpuwatchd.cli.upgrade_options import add_upgrade_commands
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Overrides
from gpuwatchd.model.errors import UsageError

_EXIT_STATUS = "Exit status: 0 healthy, 1 degraded, 2 failed, 3 unknown or could not run."
_DURATIONS = "Durations look like 500ms, 30s, 10m or 1h."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit with 2, which drains nodes.
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser(first_word: str | None = None) -> argparse.ArgumentParser:
    """If `first_word` is `status`, which must be quick, the other commands are left out."""
    parser = _Parser(
        prog="gpuwatchd",
        description="Runs verified transformer kernels on each GPU and says whose problem each failure is.",
        epilog=_EXIT_STATUS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuwatchd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, epilog: str | None = None, *, json: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        common = sub.add_argument_group("general")
        common.add_argument("--config", metavar="FILE", help="the configuration file")
        common.add_argument("--state-dir", metavar="DIR", help="the folder of the database and the locks")
        common.add_argument("--sysroot", metavar="DIR", help="where the host's /sys, /proc and /dev are")
        if json:
            common.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    status = functools.partial(command, "status", "show what the running daemon knows", _EXIT_STATUS)
    if first_word == "status":
        status()
        return parser
    _run_options(command("run", "probe on a schedule and serve metrics", _DURATIONS, json=False))
    _check_options(command("check", "run one round now, with or without a daemon", _EXIT_STATUS))
    status()
    _explain_options(
        command(
            "explain",
            "find the root cause in a job's or the kernel's log",
            "Exit status: 0 nothing found or the job's own bug, 2 hardware or driver, 1 anything else.",
        )
    )
    _isolate_options(command("isolate", "narrow a failing probe by experiment", _EXIT_STATUS))
    add_upgrade_commands(command)
    _selftest_options(command("selftest", "provoke real failures in a worker and show that each is caught"))
    _events_options(
        command("events", "show the history", "A TIME is a duration ago, or like 2026-03-01T09:30.")
    )
    _pause_options(command("pause", "let go of GPUs for maintenance or a job", _DURATIONS))
    _hold_options(command("resume", "release a pause"))
    _clear_options(command("clear", "end conditions that wait for an operator, or retire a removed GPU"))
    _daemon_options(command("config", "validate and print the effective configuration"))
    add_service_commands(command)
    add_slurm_commands(command)
    return parser


def overrides_of(arguments: argparse.Namespace) -> Overrides:
    given: dict[str, Any] = {}
    for name in Overrides.__struct_fields__:
        if (value := getattr(arguments, name, None)) is not None:
            given[name] = tuple(value) if isinstance(value, list) else value
    return Overrides(**given)


def _daemon_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="default 127.0.0.1:20835")
    parser.add_argument("--interval", metavar="DURATION", type=duration, help="between rounds; default 10m")
    environment_options(parser)


def _run_options(parser: argparse.ArgumentParser) -> None:
    _daemon_options(parser)
    parser.add_argument(
        "--log-format", choices=["auto", "text", "journal", "json"], help="auto suits journald or a terminal"
    )


def _check_options(parser: argparse.ArgumentParser) -> None:
    gpu_option(parser, "check only this GPU")
    probes = parser.add_mutually_exclusive_group()
    probes.add_argument(
        "--probe", metavar="NAME", action="append", help="run only this probe, such as gemm (repeatable)"
    )
    probes.add_argument(
        "--no-probes", action="store_true", help="start no GPU work; judge passive evidence alone"
    )
    parser.add_argument(
        "--level", choices=["quick", "full"], default="quick", help="which set of probes to run"
    )
    parser.add_argument(
        "--whole-memory", action="store_true", help="run the memory probe over most of the free memory"
    )
    parser.add_argument("--seed", type=int, help="use these inputs, to replay a failure")
    environment_options(parser)


def _explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="the logs of one job; - or none is standard input"
    )
    parser.add_argument(
        "--probe", action="store_true", help="also try to reproduce the failure on this machine"
    )
    gpu_option(parser, "with --probe, the job's GPU")
    environment_options(parser)


def _isolate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--probe", metavar="NAME", required=True, help="the probe that fails")
    parser.add_argument("--case", metavar="NAME", help="start from this case instead of the first that fails")
    gpu_option(parser, "start on this GPU")
    parser.add_argument(
        "--reproducer", metavar="FILE", help="write a standalone script that shows the failure"
    )
    parser.add_argument("--seed", type=int, help="use these inputs")
    parser.add_argument("--max-trials", metavar="N", type=positive, help="the budget of workers")
    parser.add_argument("--max-time", metavar="DURATION", type=duration, help="the budget of time")
    environment_options(parser)


def _selftest_options(parser: argparse.ArgumentParser) -> None:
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


def _events_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="TIME", help="leave out older events")
    parser.add_argument("--until", metavar="TIME", help="leave out newer events")
    gpu_option(parser, "only this GPU's events")
    parser.add_argument("--cause", action="append", default=[], help="only events of this cause (repeatable)")
    parser.add_argument("--limit", metavar="N", type=positive, default=200, help="the newest N; default 200")


def _hold_options(parser: argparse.ArgumentParser) -> None:
    gpu_option(parser, "only this GPU")
    parser.add_argument("--name", help="the hold's name; by default yours, or the job's")
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--job", metavar="ID", type=positive, help="the hold of this Slurm job, which ends with it"
    )
    job.add_argument("--pid", type=positive, help="the hold of this process, which ends with it")


def _pause_options(parser: argparse.ArgumentParser) -> None:
    _hold_options(parser)
    parser.add_argument(
        "--for", dest="duration", metavar="DURATION", type=duration, help="end by itself after this long"
    )
    parser.add_argument("--reason", metavar="TEXT", help="shown by status")
    parser.add_argument(
        "--wait",
        metavar="DURATION",
        type=duration,
        default=Duration(30),
        help="how long to wait for workers; default 30s",
    )


def _clear_options(parser: argparse.ArgumentParser) -> None:
    gpu_option(parser, "this GPU's conditions")
    parser.add_argument("--cause", action="append", default=[], help="conditions of this cause (repeatable)")
    parser.add_argument("--all", action="store_true", help="every condition")
    parser.add_argument("--reason", metavar="TEXT", help="why; kept in the history with your name")
