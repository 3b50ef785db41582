"""The list of commands, and the parser that joins them. A command's options are in its own module."""

import argparse
import importlib
from collections.abc import Sequence
from typing import NoReturn

from gpuwatchd import __version__
from gpuwatchd.cli.options import HEALTH_EXIT_HELP
from gpuwatchd.model.errors import UsageError

# Each name is that of a module in `gpuwatchd.cli.commands`. `--help` lists them in this order.
COMMANDS = {
    "run": "probe on a schedule and serve metrics",
    "check": "run one round now, with or without a daemon",
    "status": "show what the running daemon knows",
    "fleet": "list the verdicts of many hosts, worst first",
    "doctor": "say whether this shell's Python can use a GPU, and what to do if not",
    "environments": "find people's installations of torch, and say which cannot work here",
    "advisories": "list the known defects of this host's stack, or of a planned one",
    "explain": "find the root cause in a job's or the kernel's log",
    "isolate": "narrow a failing probe by experiment",
    "burn": "put all GPUs under sustained, verified load, as for a new or repaired node",
    "netcheck": "find the bad node of a job; start it once on each node, with srun or torchrun",
    "report": "collect the evidence for a vendor's return or an upstream bug",
    "snapshot": "record the stack, the full level's results and timings",
    "compare": "say whether an upgrade made things better or worse",
    "baseline": "show or accept the daemon's own comparisons",
    "selftest": "provoke real failures in a worker and show that each is caught",
    "events": "show the history",
    "pause": "let go of GPUs for maintenance or a job",
    "resume": "release a pause",
    "clear": "end conditions that wait for an operator, or retire a removed GPU",
    "config": "validate and print the effective configuration",
    "expect": "print the [expect] section that describes this machine's GPUs",
    "install": "install or upgrade the systemd service, as root",
    "uninstall": "remove the systemd service, as root",
    "prestart": "create NVIDIA's device nodes, as root; the service runs this itself",
    "slurm": "act as Slurm's health check, prolog or epilog",
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises UsageError for a bad command line."""

    def error(self, message: str) -> NoReturn:
        # argparse would exit with 2, which drains nodes.
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result's `execute` is the function that runs its command."""
    parser = _Parser(
        prog="gpuwatchd",
        description="Runs verified transformer kernels on each GPU and says whose problem each failure is.",
        epilog=HEALTH_EXIT_HELP,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuwatchd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # No option before the command takes a value, so the first such word is the command.
    chosen = next((word for word in words if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Importing only this command's module keeps `status` quick.
        if name == chosen:
            module = importlib.import_module(f"gpuwatchd.cli.commands.{name}")
            module.add_options(command)
            command.set_defaults(execute=module.execute)
    return parser.parse_args(words)
