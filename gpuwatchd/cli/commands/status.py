"""`gpuwatchd status`: ask the running daemon for its verdict."""

import argparse
import gc

import msgspec

from gpuwatchd.cli.options import HEALTH_EXIT_HELP, general_options, overrides_of
from gpuwatchd.cli.status_report import present_status
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.status import Status
from gpuwatchd.state.storage.status_socket import fetch_status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = HEALTH_EXIT_HELP
    general_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    # The process is too short-lived to need the garbage collector, which would scan every module on exit.
    gc.disable()
    gc.freeze()
    answer = fetch_status(load_configuration(overrides_of(arguments)).state_dir)
    try:
        status = msgspec.json.decode(answer, type=Status)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"cannot read the daemon's answer ({error}); restart it if gpuwatchd was upgraded"
        ) from None
    return present_status(status, as_json=arguments.json)
