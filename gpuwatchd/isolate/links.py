"""Which other GPUs may be reset along with one."""

from collections.abc import Mapping, Sequence

from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.telemetry import Readings


def with_linked(gpu: Gpu, gpus: Sequence[Gpu], sample: HostSample | None) -> list[Gpu]:
    """`gpu`, the other partitions of its card, and every device that links lead to, however indirectly."""
    pairs = _linked_cards(gpus, sample.readings if sample else {})
    cards = {gpu.pci_address}
    while further := {card for pair in pairs if pair & cards for card in pair} - cards:
        cards |= further
    others = [each for each in gpus if each.pci_address in cards and each.state != "partitioned"]
    return [gpu, *(each for each in others if each.id != gpu.id)]


def _linked_cards(gpus: Sequence[Gpu], readings: Mapping[str, Readings]) -> list[set[str]]:
    card_of = {gpu.id: gpu.pci_address for gpu in gpus}
    groups = []
    # A link known only by its number may lead to any other card that has one of its kind.
    fabrics: dict[str, set[str]] = {}
    for gpu in gpus:
        reading = readings.get(gpu.id, Readings())
        peers = [route.peer for route in reading.routes if route.kind != "pcie"]
        for link in reading.links or ():
            if link.name in card_of:
                peers.append(link.name)
            elif link.up:
                fabrics.setdefault(link.kind, set()).add(gpu.pci_address)
        groups.append({gpu.pci_address, *(card_of[peer] for peer in peers if peer in card_of)})
    return [*groups, *fabrics.values()]
