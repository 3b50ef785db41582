"""Joining the GPUs of a sample with those seen before."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.host.inventory import in_state, is_excluded, listing_order, recall
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import KnownGpu
from gpuwatchd.model.state import State


def take_inventory(state: State, sample: HostSample, exclude: Sequence[str]) -> list[Gpu]:
    """Update the known GPUs and return all that the machine should have, or else the CPU."""
    _follow_cards(state, sample)
    before = {key: known.gpu for key, known in state.gpus.items()}
    present = {gpu.id: recall(gpu, before.get(gpu.id)) for gpu in sample.gpus}
    for gpu in present.values():
        if gpu.state != "lost" and gpu.id in before and before[gpu.id].state == "lost":
            _await_new_probes(state, gpu.id)
    missing = []
    for gpu in remembered_gpus(state):
        if gpu.id in present:
            continue
        parent = present.get(gpu.parent or "")
        if parent and parent.state in WORKING:
            _forget_partition(state, gpu)
        elif gpu.state == "unmanaged":
            forget_gpu(state, gpu.id)
        elif gpu.parent is None:
            missing.append(_absent(gpu, sample))
    excluded = [name.lower() for name in exclude]
    gpus = [
        in_state(gpu, "unmanaged", "excluded by the configuration") if is_excluded(gpu, excluded) else gpu
        for gpu in (*present.values(), *missing)
    ]
    state.gpus.update({gpu.id: KnownGpu(gpu=gpu) for gpu in gpus})
    if not gpus and not sample.gpu_signs:
        return [CPU]
    return sorted(gpus, key=listing_order)


def remembered_gpus(state: State) -> list[Gpu]:
    return sorted((known.gpu for known in state.gpus.values() if not known.shelved), key=listing_order)


def forget_gpu(state: State, gpu_id: str) -> None:
    gone = {key for key, known in state.gpus.items() if gpu_id in (key, known.gpu.parent)}
    state.gpus = {key: known for key, known in state.gpus.items() if key not in gone}
    state.move_records(lambda old: None if old in gone else old)


def _absent(gpu: Gpu, sample: HostSample) -> Gpu:
    if gpu.on_bus:
        return in_state(gpu, "lost", "it was seen before, and is no longer on the PCI bus")
    # It was only ever known through a vendor's interface, so that must answer before it counts as gone.
    if failures := [collector.error for collector in sample.collectors if collector.error]:
        return in_state(gpu, "unreadable", failures[0])
    return in_state(gpu, "lost", "it was seen before, and the driver no longer lists it")


def _await_new_probes(state: State, gpu_id: str) -> None:
    """Invalidate a card's probe records: it was off the bus, so what it passed before proves nothing."""
    for key, record in state.probes.items():
        if record.gpu.startswith(gpu_id):
            state.probes[key] = replace(record, boot_id="")


def _forget_partition(state: State, partition: Gpu) -> None:
    # Repartitioning must not wipe out a fault of the card.
    for condition in list(state.conditions.values()):
        if (
            condition.gpu == partition.id
            and condition.blame == "hardware"
            and "probe" not in condition.cleared_by
        ):
            inherited = replace(condition, gpu=partition.parent)
            state.conditions[inherited.key] = inherited
    forget_gpu(state, partition.id)


def _follow_cards(state: State, sample: HostSample) -> None:
    """Records follow a card's UUID: a moved card keeps them, and a new card in its slot starts fresh."""
    cards = {gpu.id: gpu for gpu in sample.gpus if gpu.parent is None}
    uuids = Counter(gpu.uuid for gpu in cards.values())
    slots = {gpu.uuid: gpu.id for gpu in cards.values() if gpu.uuid and uuids[gpu.uuid] == 1}
    moves: dict[str, str | None] = {}
    for slot, known in state.gpus.items():
        before = known.gpu
        if before.parent is None and before.uuid in slots:
            moves[slot] = slots[before.uuid]
        elif slot in cards and _is_another_card(cards[slot], before):
            moves[slot] = before.uuid
    moves = {old: new for old, new in moves.items() if old != new}
    if not moves:
        return
    displaced = {slot for slot in moves.values() if slot in state.gpus}
    partitions = {key for key, known in state.gpus.items() if known.gpu.parent in moves}
    moves = dict.fromkeys(displaced | partitions) | moves
    state.move_records(lambda old: moves.get(old, old))
    state.gpus = {
        new: KnownGpu(gpu=replace(known.gpu, id=new), shelved=new not in cards) if old in moves else known
        for old, known in state.gpus.items()
        if (new := moves.get(old, old))
    }


def _is_another_card(now: Gpu, before: Gpu) -> bool:
    pairs = ((now.uuid, before.uuid), (now.pci_device_id, before.pci_device_id))
    return any(one and other and one != other for one, other in pairs)
