"""Creating the GPUs' device nodes before the service starts, since its sandbox cannot."""

import os

from gpuwatchd.host.pci import BusScanner
from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.install.system import TOOL_PATH


def create_device_nodes(sysroot: str) -> list[str]:
    """Return what went wrong. A vendor is asked only if a card is, or could be, bound to its driver."""
    cards = [card for card in BusScanner(sysroot).scan().gpus if not card.for_guests]
    problems = []
    for vendor in all_vendors():
        if any(card.vendor == vendor.name and card.driver in (None, vendor.driver) for card in cards):
            problems += vendor.create_device_nodes(sysroot, os.environ.get("PATH", TOOL_PATH))
    return problems
