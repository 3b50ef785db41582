"""`gpuwatchd run`: the daemon."""

import argparse

from gpuwatchd.cli.options import DURATIONS_HELP, daemon_options, general_options, overrides_of
from gpuwatchd.cli.output import OK
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.daemon.main import run_daemon


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DURATIONS_HELP
    general_options(parser, json=False)
    daemon_options(parser)
    parser.add_argument(
        "--log-format", choices=["auto", "text", "journal", "json"], help="auto suits journald or a terminal"
    )


def execute(arguments: argparse.Namespace) -> int:
    overrides = overrides_of(arguments)
    run_daemon(lambda: load_configuration(overrides))
    return OK
