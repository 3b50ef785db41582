"""A card's critical hardware faults: counting them, and what it takes to return to service after one."""

from collections.abc import Callable, Iterable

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


def follow_faults(step: Step, settings: Settings) -> None:
    """End each fault that has no condition left, and start one for each new critical hardware condition."""
    end_faults(step)
    for (card, cause), condition in _active(step).items():
        if card in step.state.gpus and cause not in _ongoing(step.state.gpus[card]):
            if _is_same_incident(step, card, cause):
                _reopen(step, card, cause)
            else:
                _start(step, card, condition, settings.policy.repeat_limit)


def end_faults(step: Step) -> None:
    """End each fault that has no condition left. Its card must then pass the full level."""
    for card, cause in _end_inactive(step):
        # What it passed while the fault lasted proves nothing.
        require_new_probes(step, card)
        _update(step, card, unproven_cause=cause)


def note_sound_readings(step: Step, cards: Iterable[str]) -> None:
    """These cards have just been read, and the faults that had ended did not come back."""
    for card in cards:
        known = step.state.gpus.get(card)
        if known and known.faults:
            faults = (replace(each, seen_sound=each.ended is not None) for each in known.faults)
            _update(step, card, faults=tuple(faults))


def waive_faults(step: Step, matches: Callable[[str | None, str], bool]) -> None:
    """An operator's word ends a fault with no need for the full level. It still counts towards a repeat."""
    _end_inactive(step)
    for card, known in list(step.state.gpus.items()):
        if known.unproven_cause and matches(card, known.unproven_cause):
            _update(step, card, unproven_cause=None)


def accept_proof(step: Step, card: str) -> None:
    """The card has passed the full level, and the conditions that waited for that are cleared."""
    _end_inactive(step, only=card)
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


def _is_same_incident(step: Step, card: str, cause: str) -> bool:
    """Whether the last fault of this cause was never shown to be over.

    One incident can reach us twice: a counter is read after the reset that followed it, a log line is read
    late, or a lost card has its driver reloaded in vain.
    """
    known = step.state.gpus[card]
    last = next((each for each in reversed(recent_faults(known, step.now)) if each.cause == cause), None)
    if last is None:
        return False
    if last.boot_id != step.boot_id:
        # A reboot restarts the error counters and the log.
        return not (last.seen_sound or "reset_then_probe" in catalogue()[cause].cleared_by)
    has_worked = known.unproven_cause is None or any(
        step.state.card_of(record.gpu) == card and (record.last_passed or 0) > (last.ended or 0)
        for record in step.state.probes.values()
    )
    return not (last.seen_sound and has_worked)


def _reopen(step: Step, card: str, cause: str) -> None:
    faults = list(step.state.gpus[card].faults)
    last = max(index for index, each in enumerate(faults) if each.cause == cause)
    faults[last] = replace(faults[last], ended=None, seen_sound=False)
    _update(step, card, faults=tuple(faults))


def _start(step: Step, card: str, condition: Condition, limit: int) -> None:
    known, cause = step.state.gpus[card], condition.cause
    # A condition that was stored without its fault dates from when it was raised.
    since = step.now if any(each.cause == cause for each in known.faults) else condition.since
    fault = Fault(cause=cause, summary=condition.summary, since=since, boot_id=step.boot_id)
    faults = (*recent_faults(known, step.now), fault)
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


def _end_inactive(step: Step, only: str | None = None) -> list[tuple[str, str]]:
    """End the faults that have no active condition, and return the card and cause of each."""
    active, ended = _active(step), []
    for card, known in list(step.state.gpus.items()):
        over = sorted(cause for cause in _ongoing(known) if (card, cause) not in active)
        if over and only in (None, card):
            faults = (
                replace(each, ended=step.now) if each.cause in over and each.ended is None else each
                for each in known.faults
            )
            _update(step, card, faults=tuple(faults))
            ended += [(card, cause) for cause in over]
    return ended


def _update(step: Step, card: str, **changes: object) -> None:
    if card in step.state.gpus:
        step.state.gpus[card] = replace(step.state.gpus[card], **changes)
