import argparse
import gc

import msgspec

from gpuwatchd.cli.output import EXIT_STATUS, print_json
from gpuwatchd.cli.parser import overrides_of
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.status import Status
from gpuwatchd.store.status_socket import fetch_status


def execute(arguments: argparse.Namespace) -> int:
    # It ends before it has garbage, for which Python would still search every module, on exit too.
    gc.disable()
    gc.freeze()
    answer = fetch_status(load_configuration(overrides_of(arguments)).state_dir)
    try:
        status = msgspec.json.decode(answer, type=Status)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"cannot read the daemon's answer ({error}); restart it if gpuwatchd was upgraded"
        ) from None
    return present(status, as_json=arguments.json)


def present(status: Status, *, as_json: bool) -> int:
    if as_json:
        print_json(**msgspec.structs.asdict(status))
    else:
        from gpuwatchd.cli.report import print_report

        print_report(status)
    return EXIT_STATUS[status.health]
