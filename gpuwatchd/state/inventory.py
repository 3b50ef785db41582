"""What the state says about the machine's GPUs."""

from gpuwatchd.host.inventory import listing_order
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Fault, KnownGpu
from gpuwatchd.model.state import State

_RECENT_SECONDS = 30 * 86400


def remembered_gpus(state: State) -> list[Gpu]:
    return sorted((known.gpu for known in state.gpus.values() if not known.shelved), key=listing_order)


def expected_gpus(state: State, sample: HostSample) -> list[Gpu]:
    """Once `sample` is recorded: all the GPUs that the machine should have, or else the CPU."""
    present = {gpu.id for gpu in sample.gpus}
    gpus = [gpu for gpu in remembered_gpus(state) if gpu.parent is None or gpu.id in present]
    return gpus if gpus or sample.gpu_signs else [CPU]


def recent_faults(known: KnownGpu, now: float) -> tuple[Fault, ...]:
    """The card's faults that began in the last 30 days, or are still going on."""
    return tuple(each for each in known.faults if each.ended is None or now - each.since < _RECENT_SECONDS)


def full_level_needed_since(state: State, gpu: Gpu) -> float | None:
    """If a hardware fault of its card waits for the full level: the time after which that must pass."""
    card = state.gpus.get(gpu.pci_address)
    times = [
        each.last_seen
        for each in state.conditions.values()
        if each.is_hardware_fault and "probe" in each.cleared_by and each.gpu in (gpu.id, gpu.parent)
    ]
    if card and card.unproven_cause:
        times.append(card.evidence_since or 0.0)
    return max(times, default=None)
