"""`gpuwatchd expect`: print the [expect] section that describes this machine's GPUs."""

import argparse
import contextlib
import sys

import tomli_w

from gpuwatchd.cli.options import general_options, overrides_of
from gpuwatchd.cli.output import OK, print_json
from gpuwatchd.config.expect import CARD_FIELDS
from gpuwatchd.config.loader import load_configuration
from gpuwatchd.diagnosis.expectations.inventory import managed_cards, reading_of
from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.model.errors import UsageError
from gpuwatchd.probing.driver_access import DriverAccess
from gpuwatchd.state.inventory import remembered_gpus
from gpuwatchd.state.storage.opening import open_store

_HEADER = "# As found just now. Count the filled slots too, since a dead card is not found.\n"


def add_options(parser: argparse.ArgumentParser) -> None:
    general_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    with (
        contextlib.closing(open_store(configuration)) as store,
        contextlib.closing(DriverAccess(configuration, store)) as driver,
    ):
        sample = driver.sample()
        with store.reading() as state:
            remembered = remembered_gpus(state)
    if sample is None:
        raise UsageError("the host is paused, so its GPUs cannot be read; run `gpuwatchd resume` first")
    cards = managed_cards(sample.gpus)
    gone = {card.id for card in managed_cards(remembered)} - {gpu.id for gpu in sample.gpus}
    troubles = [f"{card.id}: {card.state_reason}" for card in cards if card.state not in WORKING]
    troubles += [*(f"{card} has gone" for card in sorted(gone)), *(() if cards else sample.gpu_signs)]
    if troubles:
        raise UsageError(f"not every GPU can be read ({troubles[0]}); see `gpuwatchd check --no-probes`")
    section: dict[str, object] = {"gpus": len(cards)}
    for field in CARD_FIELDS:
        if values := sorted({value for card in cards if (value := reading_of(card, field))}):
            section[field] = values if len(values) > 1 else values[0]
    if ports := len(sample.working_ports):
        section["fabric_ports"] = ports
    if arguments.json:
        print_json(expect=section)
    else:
        # TOML is UTF-8 whatever the locale. The blank line lets it be appended to any file.
        sys.stdout.buffer.write(f"\n{_HEADER}{tomli_w.dumps({'expect': section})}".encode(errors="replace"))
    return OK
