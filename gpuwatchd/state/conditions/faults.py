"""A card's critical hardware faults: counting them, and what it takes to return to service after one."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import catalogue, finding
from gpuwatchd.model.records import Condition, Fault, KnownGpu
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.inventory import recent_faults

# The subject of the condition that keeps a card out after too many faults.
_REPEATED = "repeated"
_FAULTS_KEPT = 50

# A card and a cause.
_Kind = tuple[str | None, str]


def follow_faults(step: Step, settings: Settings, *, read_cards: Collection[str] = ()) -> None:
    """Start a fault for each new kind of critical hardware condition, and end each that has none left.

    `read_cards` have just been read, so it is now known whether what an operator cleared there still holds.
    """
    active = _active(step)
    for card, known in list(step.state.gpus.items()):
        if card in read_cards and known.cleared_causes:
            for cause in known.cleared_causes:
                if (card, cause) not in active:
                    _end(step, card, cause)
            _update(step, card, cleared_causes=())
        known = step.state.gpus[card]
        for cause in _ongoing(known).difference(known.cleared_causes):
            if (card, cause) not in active:
                _end(step, card, cause)
                # What it passed while the fault lasted proves nothing.
                require_new_probes(step, card)
                _update(step, card, unproven_cause=cause)
    for (place, cause), condition in active.items():
        if place in step.state.gpus and cause not in _ongoing(step.state.gpus[place]):
            _start(step, place, condition, settings.policy.repeat_limit)


def waive_faults(
    step: Step, cleared: Sequence[Condition], matches: Callable[[str | None, str], bool]
) -> None:
    """An operator's word ends a fault with no need for the full level. It still counts towards a repeat."""
    active = _active(step)
    # A reading that is still bad raises these again, which is no new fault.
    read = {(each.gpu, each.cause) for each in cleared if each.source in ("inventory", "telemetry")}
    for card, known in list(step.state.gpus.items()):
        over = {cause for cause in _ongoing(known) if (card, cause) not in active}
        waiting = {cause for cause in over if (card, cause) in read}.union(known.cleared_causes)
        for cause in over - waiting:
            _end(step, card, cause)
        _update(step, card, cleared_causes=tuple(sorted(waiting)))
        if known.unproven_cause and matches(card, known.unproven_cause):
            _update(step, card, unproven_cause=None)


def accept_proof(step: Step, card: str) -> None:
    """The card has passed the full level, and the conditions that waited for that are cleared."""
    if known := step.state.gpus.get(card):
        active = _active(step)
        for cause in _ongoing(known).difference(known.cleared_causes):
            if (card, cause) not in active:
                _end(step, card, cause)
        _update(step, card, unproven_cause=None)


def require_new_probes(step: Step, card: str) -> None:
    """From now on, only probes that start later are evidence for this card and its partitions."""
    _update(step, card, evidence_since=step.now)
    for key, record in step.state.probes.items():
        if record.boot_id != "" and step.state.card_of(record.gpu) == card:
            step.state.probes[key] = replace(record, boot_id="")


def _active(step: Step) -> dict[_Kind, Condition]:
    """The faults that are going on. One that has been reset only waits for its proof."""
    return {
        (step.state.card_of(each.gpu), each.cause): each
        for each in step.conditions()
        if each.is_hardware_fault and each.subject != _REPEATED
        if each.cleared_by != ("probe",) or "reset_then_probe" not in catalogue()[each.cause].cleared_by
    }


def _ongoing(known: KnownGpu) -> set[str]:
    return {fault.cause for fault in known.faults if fault.ended is None}


def _start(step: Step, card: str, condition: Condition, limit: int) -> None:
    known, cause = step.state.gpus[card], condition.cause
    # A condition that was stored without its fault dates from when it was raised.
    since = step.now if any(each.cause == cause for each in known.faults) else condition.since
    faults = (*recent_faults(known, step.now), Fault(cause=cause, summary=condition.summary, since=since))
    # Never an ongoing one, which would start again.
    surplus = [each for each in faults[:-_FAULTS_KEPT] if each.ended is not None]
    _update(step, card, faults=tuple(each for each in faults if each not in surplus))
    count = sum(each.cause == cause for each in faults)
    if count >= limit and condition.cleared_by != ("operator",):
        held = finding(
            cause,
            gpu=card,
            subject=_REPEATED,
            blame="hardware",
            severity="critical",
            summary=f"{condition.summary.rstrip('.')}. It is fault {count} of this kind in 30 days",
            evidence=condition.evidence,
            advice="No reset or passing probe ends this (policy.repeat_limit). Have the card repaired or "
            f"replaced. To put it back in service: gpuwatchd clear --gpu {card}",
        )
        step.raise_condition(held, "inventory", cleared_by=("operator",))


def _end(step: Step, card: str, cause: str) -> None:
    faults = (
        replace(each, ended=step.now) if each.cause == cause and each.ended is None else each
        for each in step.state.gpus[card].faults
    )
    _update(step, card, faults=tuple(faults))


def _update(step: Step, card: str, **changes: object) -> None:
    if card in step.state.gpus:
        step.state.gpus[card] = replace(step.state.gpus[card], **changes)
