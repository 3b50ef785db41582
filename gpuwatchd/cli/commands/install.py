"""`gpuwatchd install`: install or upgrade the systemd service."""

import argparse
import os
import sys
from pathlib import Path

from gpuwatchd import __version__
from gpuwatchd.cli.options import general_options, refuse_options
from gpuwatchd.cli.output import DEGRADED, OK, UNKNOWN, print_json
from gpuwatchd.config.locations import SYSTEM_CONFIG
from gpuwatchd.install.installer import Outcome, Request, install
from gpuwatchd.install.layout import OPT_INS
from gpuwatchd.model.text import printable


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--config or --python gives the first configuration; an existing one is kept. "
        "Exit status: 0 running, 1 running with warnings, 3 left as it was."
    )
    general_options(parser)
    parser.add_argument(
        "--python", metavar="PATH", action="append", default=[], help="an interpreter to probe (repeatable)"
    )
    parser.add_argument(
        "--replace-config", action="store_true", help="replace the configuration, once the new one is tried"
    )
    parser.add_argument(
        "--docker",
        action=argparse.BooleanOptionalAction,
        help="let the service use Docker, which is root-equivalent; kept across upgrades",
    )
    parser.add_argument(
        "--apptainer",
        action=argparse.BooleanOptionalAction,
        help="let the service start containers in user namespaces; kept across upgrades",
    )


def execute(arguments: argparse.Namespace) -> int:
    refuse_options(arguments, "state_dir", "sysroot")
    request = Request(
        pythons=tuple(arguments.python),
        config=None if arguments.config is None else Path(os.path.expanduser(arguments.config)),
        replace_config=arguments.replace_config,
        opt_ins={name: getattr(arguments, name) for name in OPT_INS},
    )
    outcome = install(request, lambda step: print(step, file=sys.stderr))
    report = outcome.report
    if arguments.json:
        print_json(
            installed=outcome.installed,
            changed=outcome.changed,
            version=__version__,
            environments=report.environments,
            problems=report.problems,
            notes=outcome.notes,
        )
    else:
        _print(outcome)
    if not outcome.installed:
        return UNKNOWN
    return DEGRADED if report.has("warning") else OK


def _print(outcome: Outcome) -> None:
    for each in outcome.report.environments:
        if each.torch:
            print(printable(f"{each.name}: Python {each.python}, torch {each.torch}, {each.runtime}"))
    for problem in outcome.report.problems:
        where = f" in {problem.environment}" if problem.environment else ""
        print("\n" + printable(f"{problem.severity.upper()}{where}: {problem.summary}"))
        for line in filter(None, (*problem.evidence, problem.advice)):
            print(f"  {printable(line)}")
    print()
    for note in outcome.notes:
        print(printable(note))
    if not outcome.installed:
        print("The service was left as it was. Mend the errors, then run this again.")
        return
    state = "running" if outcome.changed else "already running"
    print(f"gpuwatchd {__version__} is {state} with {SYSTEM_CONFIG}. See `gpuwatchd status`.")
