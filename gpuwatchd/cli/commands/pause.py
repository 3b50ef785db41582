"""`gpuwatchd pause`: place a hold, and wait until no worker is left on its GPUs."""

import argparse
import contextlib

from gpuwatchd.cli.operator import changing_state, hold_name, hold_options, known_gpus, operator_name
from gpuwatchd.cli.options import DURATIONS_HELP, duration, general_options, overrides_of
from gpuwatchd.cli.output import OK, print_json
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Configuration, load_configuration
from gpuwatchd.host.jobs import process_start
from gpuwatchd.host.kmsg import last_sequence
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Hold
from gpuwatchd.model.text import printable
from gpuwatchd.state.conditions.evidence import GpusListed, MaintenanceBegan
from gpuwatchd.state.inventory import remembered_gpus
from gpuwatchd.state.pauses import start_pause
from gpuwatchd.state.storage.release import wait_until_released
from gpuwatchd.state.storage.status_socket import fetch_status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DURATIONS_HELP
    general_options(parser)
    hold_options(parser)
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


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    name, by = hold_name(arguments), operator_name()
    pid_started = arguments.pid and process_start(arguments.pid)
    if arguments.pid and pid_started is None:
        raise UsageError(f"there is no process {arguments.pid}; pass the PID of a running job")
    if arguments.gpu:
        _learn_gpus(configuration)
    log_end = None if arguments.job or arguments.pid else last_sequence(configuration.sysroot)
    with changing_state(configuration) as transaction:
        gpus = [gpu.id for gpu in known_gpus(transaction.state, arguments.gpu)] if arguments.gpu else None
        places: list[str | None] = [*gpus] if gpus else [None]
        holds = [
            Hold(
                name=name,
                gpu=gpu,
                by=by,
                reason=arguments.reason and printable(arguments.reason, 200),
                since=transaction.now,
                until=arguments.duration and transaction.now + arguments.duration,
                slurm_job=arguments.job and str(arguments.job),
                pid=arguments.pid,
                pid_started=pid_started,
                boot_id=transaction.boot_id,
            )
            for gpu in places
        ]
        for hold in holds:
            if not hold.for_job:
                transaction.apply(MaintenanceBegan(hold, log_end))
            start_pause(transaction.state, hold)
    places_named = ", ".join(gpus or ["the host"])
    maintenance = gpus is None and not holds[0].for_job
    wait_until_released(configuration.state_dir, gpus, driver=maintenance, timeout=arguments.wait)
    daemon = _daemon_answers(configuration)
    if arguments.json:
        print_json(holds=holds, daemon=daemon)
    elif not daemon:
        print(
            printable(
                f"Paused {places_named} as {name!r}, but no daemon uses {configuration.state_dir}. "
                "If one is running, pass its --state-dir."
            )
        )
    else:
        closed = " and the driver is closed" if maintenance else ""
        print(f"Paused {places_named} as {name!r}: no worker is left{closed}.")
    return OK


def _daemon_answers(configuration: Configuration) -> bool:
    try:
        return bool(fetch_status(configuration.state_dir))
    except UsageError:
        return False


def _learn_gpus(configuration: Configuration) -> None:
    """Where gpuwatchd has never run, sample the machine once, so that its GPUs can be named."""
    with changing_state(configuration) as transaction:
        if remembered_gpus(transaction.state) or transaction.state.probes or transaction.state.holds:
            return
    from gpuwatchd.host.monitor import HostMonitor

    settings = configuration.settings
    with contextlib.closing(
        HostMonitor(configuration.sysroot, settings.telemetry, settings.exclude)
    ) as monitor:
        sample = monitor.sample()
    with changing_state(configuration) as transaction:
        transaction.apply(GpusListed(sample, settings))
