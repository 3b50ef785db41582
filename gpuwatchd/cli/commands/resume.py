"""`gpuwatchd resume`: release a hold that `pause` placed."""

import argparse

from gpuwatchd.cli.operator import changing_state, hold_name, hold_options, known_gpus, operator_name
from gpuwatchd.cli.options import general_options, overrides_of
from gpuwatchd.cli.output import OK, print_json
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.host.kmsg import last_sequence
from gpuwatchd.state.pauses import describe_pause
from gpuwatchd.state.resuming import end_pause, expire_pauses, pauses_without_job


def add_options(parser: argparse.ArgumentParser) -> None:
    general_options(parser)
    hold_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    name, by = hold_name(arguments), operator_name()
    with changing_state(configuration) as transaction:
        holds = list(transaction.state.holds.values())
    without_job = pauses_without_job(holds, configuration.sysroot)
    ends_maintenance = any(hold.name == name and not hold.for_job for hold in holds)
    log_end = last_sequence(configuration.sysroot) if ends_maintenance else None
    with changing_state(configuration) as transaction:
        gpus = {gpu.id for gpu in known_gpus(transaction.state, arguments.gpu)}
        released = [
            h for h in transaction.state.holds.values() if h.name == name and (not gpus or h.gpu in gpus)
        ]
        for hold in released:
            end_pause(transaction, hold, "was released", by, log_end)
        expire_pauses(transaction, without_job)
        remaining = list(transaction.state.holds.values())
    if arguments.json:
        print_json(released=released, holds=remaining)
        return OK
    places = ", ".join(hold.gpu or "the host" for hold in released)
    print(f"Released {name!r} on {places}." if released else f"No hold named {name!r} was there to release.")
    for hold in remaining:
        print(f"{hold.gpu or 'The host'} is still {describe_pause(hold)} (release it with --name).")
    return OK
