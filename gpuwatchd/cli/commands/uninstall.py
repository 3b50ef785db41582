"""`gpuwatchd uninstall`: remove the systemd service."""

import argparse

from gpuwatchd.cli.options import general_options, refuse_options
from gpuwatchd.cli.output import OK, print_json
from gpuwatchd.install.removal import uninstall


def add_options(parser: argparse.ArgumentParser) -> None:
    general_options(parser)
    parser.add_argument(
        "--purge", action="store_true", help="also remove its configuration, history, snapshots and user"
    )


def execute(arguments: argparse.Namespace) -> int:
    refuse_options(arguments, "config", "state_dir", "sysroot")
    removed, kept = uninstall(purge=arguments.purge)
    if arguments.json:
        print_json(removed=removed, kept=kept)
        return OK
    print(f"Removed {', '.join(map(str, removed))}." if removed else "The service is not installed.")
    if kept:
        print(f"Kept {', '.join(map(str, kept))} and the service's user; --purge removes them too.")
    return OK
