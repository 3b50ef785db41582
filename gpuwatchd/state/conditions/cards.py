"""Joining the GPUs of a sample with those seen before, so that records follow the card."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.host.inventory import EXCLUDED, in_state, is_excluded, recall
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import KnownGpu
from gpuwatchd.state.conditions.faults import require_new_probes
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.inventory import remembered_gpus

# In these, the driver does not have the GPU, and has to set it up again.
_WITHOUT_DRIVER = ("no_driver", "driver_mismatch", "init_failed", "lost")


def take_inventory(step: Step, sample: HostSample, listed: Sequence[Gpu], exclude: Sequence[str]) -> None:
    """Update the known GPUs from `listed`, which are the sample's."""
    state, excluded = step.state, [name.lower() for name in exclude]
    _follow_cards(step, listed)
    before = dict(state.gpus)
    present = {gpu.id: recall(gpu, before[gpu.id].gpu if gpu.id in before else None) for gpu in listed}
    missing = []
    for gpu in remembered_gpus(state):
        if gpu.id in present or gpu.id not in state.gpus:
            continue
        if gpu.parent is None and _is_missed(step, gpu, excluded):
            missing.append(_absent(gpu, sample))
        elif gpu.parent is None:
            _shelve(step, gpu.id)
        elif gpu.parent in present and present[gpu.parent].state in WORKING:
            _forget_partition(step, gpu)
    for gpu in (*present.values(), *missing):
        shown = in_state(gpu, "unmanaged", EXCLUDED) if is_excluded(gpu, excluded) else gpu
        known = state.gpus.get(gpu.id, KnownGpu(gpu=shown))
        binding = sample.driver_bindings.get(gpu.id)
        state.gpus[gpu.id] = replace(
            known, gpu=shown, shelved=False, driver_binding=binding or known.driver_binding
        )
        if gpu.parent is None and gpu.id in before and _is_new_driver_load(before[gpu.id], gpu, binding):
            require_new_probes(step, gpu.id)
            if gpu.state in WORKING:
                step.cancel_escalations(gpu.id)


def retire_card(step: Step, card: str) -> None:
    """Stop expecting a card. Its remaining conditions and its faults are kept in case it comes back."""
    _shelve(step, card)
    step.state.move_measurements(lambda old: None if old == card else old)


def _is_missed(step: Step, gpu: Gpu, excluded: Sequence[str]) -> bool:
    """Whether an absent card is still expected. A command with another `exclude` must not change that."""
    if gpu.state != "unmanaged" or (gpu.state_reason == EXCLUDED and not is_excluded(gpu, excluded)):
        return True
    return any((each.gpu, each.cause) == (gpu.id, "gpu_lost") for each in step.conditions("inventory"))


def _absent(gpu: Gpu, sample: HostSample) -> Gpu:
    if gpu.on_bus:
        return in_state(gpu, "lost", "it was seen before, and is no longer on the PCI bus")
    # It was only ever known through a vendor's interface, so that must answer before it counts as gone.
    if failures := [collector.error for collector in sample.collectors if collector.error]:
        return in_state(gpu, "unreadable", failures[0])
    return in_state(gpu, "lost", "it was seen before, and the driver no longer lists it")


def _is_new_driver_load(before: KnownGpu, gpu: Gpu, binding: str | None) -> bool:
    rebound = None not in (binding, before.driver_binding) and binding != before.driver_binding
    return (
        rebound or before.shelved or (before.gpu.state in _WITHOUT_DRIVER) != (gpu.state in _WITHOUT_DRIVER)
    )


def _shelve(step: Step, card: str) -> None:
    _forget_partitions(step, card)
    step.state.gpus[card] = replace(step.state.gpus[card], shelved=True)


def _forget_partitions(step: Step, card: str) -> None:
    for known in list(step.state.gpus.values()):
        if known.gpu.parent == card:
            _forget_partition(step, known.gpu)


def _forget_partition(step: Step, partition: Gpu) -> None:
    """The card inherits what may be its own fault, so that repartitioning wipes out none."""
    for condition in step.conditions():
        is_the_cards = condition.blame == "hardware" or condition.cleared_by == ("operator",)
        if condition.gpu == partition.id and not is_the_cards:
            step.clear(condition, "its partition is gone")
    step.move_conditions(lambda old: partition.parent if old == partition.id else old, "")
    step.state.move_measurements(lambda old: None if old == partition.id else old)
    del step.state.gpus[partition.id]


def _follow_cards(step: Step, listed: Sequence[Gpu]) -> None:
    """A moved card keeps its records, and a new card in its slot starts fresh."""
    state = step.state
    cards = {gpu.id: gpu for gpu in listed if gpu.parent is None}
    # By id and UUID, so that a sample does not compare every card with every other.
    by_name = defaultdict(list)
    for gpu in cards.values():
        for name in {gpu.card_id, gpu.uuid} - {None}:
            by_name[name].append(gpu)
    moves = {
        slot: new
        for slot, known in state.gpus.items()
        if known.gpu.parent is None and (new := _whereabouts(known.gpu, cards, by_name)) != slot
    }
    if not moves:
        return
    # A record that is left in a slot which another one takes was of the same card, before it could be named.
    unnamed = {new for new in moves.values() if new in state.gpus and new not in moves}
    for slot in (*moves, *unnamed):
        _forget_partitions(step, slot)
    step.move_conditions(lambda old: moves.get(old, old), "another card took its slot")
    state.move_measurements(lambda old: None if old in unnamed else moves.get(old, old))
    state.gpus = {
        new: replace(known, gpu=replace(known.gpu, id=new), shelved=new not in cards)
        if old in moves
        else known
        for old, known in state.gpus.items()
        if old not in unnamed and (new := moves.get(old, old))
    }
    for slot in cards.keys() & moves.values():
        require_new_probes(step, slot)


def _whereabouts(
    before: Gpu, cards: Mapping[str, Gpu], by_name: Mapping[str | None, Sequence[Gpu]]
) -> str | None:
    """The key for a known card's records: its slot, or its own name once another card has that slot.

    None if it has no name by which it could be known again.
    """
    namesakes = (*by_name.get(before.card_id, ()), *by_name.get(before.uuid, ()))
    slots = {gpu.id for gpu in namesakes if gpu.is_same_card(before)}
    if len(slots) == 1:
        return slots.pop()
    now = cards.get(before.id)
    if now is None or before.id in slots:
        return before.id
    both_named = (now.card_id or now.uuid) and (before.card_id or before.uuid)
    other_model = (
        None not in (now.pci_device_id, before.pci_device_id) and now.pci_device_id != before.pci_device_id
    )
    return (before.card_id or before.uuid) if both_named or other_model else before.id
