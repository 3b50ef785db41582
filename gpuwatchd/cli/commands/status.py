"""`gpuwatchd status`: ask the running daemon for its verdict."""

import argparse
import gc

import msgspec

from gpuwatchd.cli.options import HEALTH_EXIT_HELP, general_options, overrides_of
from gpuwatchd.cli.status_report import present_status, present_summary
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.export.summary import summarize
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.status import Status
from gpuwatchd.model.summary import StatusSummary
from gpuwatchd.model.text import printable
from gpuwatchd.state.storage.status_socket import fetch_status
from gpuwatchd.state.storage.summary_socket import fetch_summary

_PLUGIN_STATUS = {"ok": 0, "problem": 1, "unknown": 2}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{HEALTH_EXIT_HELP} With --plugin: 0 fit for jobs, 1 to be taken out, 2 unknown."
    general_options(parser)
    parser.add_argument(
        "--plugin", action="store_true", help="print one line, and exit as node-problem-detector expects"
    )


def execute(arguments: argparse.Namespace) -> int:
    # The process is too short-lived to need the garbage collector, which would scan every module on exit.
    gc.disable()
    gc.freeze()
    if arguments.plugin:
        return _as_plugin(arguments)
    folder = load_configuration(overrides_of(arguments)).state_dir
    try:
        if arguments.json:
            return present_status(msgspec.json.decode(fetch_status(folder), type=Status), as_json=True)
        return present_summary(_summary_in(fetch_summary(folder)))
    except msgspec.DecodeError as error:
        raise UsageError(
            f"cannot read the daemon's answer ({error}); restart it if gpuwatchd was upgraded"
        ) from None


def _as_plugin(arguments: argparse.Namespace) -> int:
    if arguments.json:
        raise UsageError("--plugin prints one line and no JSON; drop one of the two options")
    # Imported here, because a plain `status` needs none of the judging code.
    from gpuwatchd.cluster.daemon_status import daemon_status
    from gpuwatchd.cluster.node_verdict import NodeVerdict, node_verdict

    try:
        configuration = load_configuration(overrides_of(arguments))
        verdict = node_verdict(daemon_status(configuration), configuration.settings.policy)
    except (UsageError, OSError) as error:
        verdict = NodeVerdict("unknown", "NoAnswer", printable(str(error)))
    print(f"{verdict.state}: {verdict.message}")
    return _PLUGIN_STATUS[verdict.state]


def _summary_in(answer: bytes) -> StatusSummary:
    try:
        return msgspec.json.decode(answer, type=StatusSummary)
    except msgspec.ValidationError:
        # A daemon of an older release sent the whole status.
        return summarize(msgspec.json.decode(answer, type=Status))
