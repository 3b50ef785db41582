import argparse

from gpuwatchd.cli.output import OK
from gpuwatchd.cli.parser import overrides_of
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.daemon.main import run_daemon


def execute(arguments: argparse.Namespace) -> int:
    overrides = overrides_of(arguments)
    run_daemon(lambda: load_configuration(overrides))
    return OK
