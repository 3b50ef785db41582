"""What passing probes clear beyond their own conditions."""

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition, ProbeRecord, probe_key
from gpuwatchd.model.results import MULTI_GPU, ProbeRun
from gpuwatchd.state.conditions.controls import passing_environments
from gpuwatchd.state.conditions.faults import accept_proof
from gpuwatchd.state.conditions.maintenance import take_unconfirmed
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.inventory import full_level_needed_since
from gpuwatchd.worker.cases import FULL_PROBES, LAYERS_PROBE, QUICK_PROBES


def clear_after_quick_level(step: Step, run: ProbeRun) -> None:
    """After a whole quick round has passed, clear other sources' conditions that wait for a passing probe."""
    outcomes = {run.outcome_of(probe) for probe in QUICK_PROBES}
    # Scripts that name the other quick probes one by one have always counted as a whole round.
    whole = set(QUICK_PROBES) <= {LAYERS_PROBE, *run.probes}
    if run.unfinished or not whole or outcomes - {"skipped"} != {"pass"}:
        return
    # The card works, so what was logged in maintenance is past confirming.
    take_unconfirmed(step, run.gpu.pci_address, None)
    for condition in step.conditions():
        here = condition.gpu in (None, run.gpu.id, run.gpu.parent)
        waits = condition.source != "probe" and "probe" in condition.cleared_by
        if here and waits and not condition.is_hardware_fault and condition.last_seen < run.started:
            step.clear(condition, "a passing probe")


def clear_after_full_level(step: Step, run: ProbeRun, settings: Settings) -> None:
    """Return a card to service once every probe has passed since its fault, in one run or in several."""
    since = full_level_needed_since(step.state, run.gpu)
    if since is None or run.started <= since:
        return
    if not _has_passed(step, run.gpu, run.environment.name, settings):
        return
    # Each partition has its own share of the memory and the cores.
    siblings = (
        known.gpu
        for known in step.state.gpus.values()
        if run.gpu.parent and known.gpu.parent == run.gpu.parent and known.gpu.state == "ready"
    )
    for gpu in siblings:
        if not any(_has_passed(step, gpu, name, settings) for name in passing_environments(step, gpu.id)):
            return
    reason = "the full level passed" if settings.probes.full else "a passing probe"
    for each in step.conditions():
        if each.is_hardware_fault and "probe" in each.cleared_by and each.gpu in (run.gpu.id, run.gpu.parent):
            step.clear(each, reason)
    accept_proof(step, run.gpu.pci_address)


def _has_passed(step: Step, gpu: Gpu, environment: str, settings: Settings) -> bool:
    """Whether a GPU has passed, in one environment, what its fault asks of it."""
    since = full_level_needed_since(step.state, gpu)
    if since is None:
        return True
    # multi_gpu needs every other GPU idle, and a site's own probe may have replaced a built-in one.
    left_out = {MULTI_GPU, *(probe.name for probe in settings.probe)}
    level = FULL_PROBES if settings.probes.full else QUICK_PROBES
    keys = [probe_key(gpu.id, environment, probe) for probe in level if probe not in left_out]
    records = [
        record
        for key in keys
        if (record := step.state.probes.get(key))
        and record.boot_id == step.boot_id
        and record.finished > since
    ]
    return (
        len(records) == len(keys)
        and all(_is_no_objection(step, gpu, record) for record in records)
        and any(record.outcome == "pass" for record in records)
    )


def _is_no_objection(step: Step, gpu: Gpu, record: ProbeRecord) -> bool:
    """Whether a probe passed, or could not run. A broken model library must not keep a sound card out."""
    if record.outcome in ("pass", "skipped"):
        return True
    card = step.state.gpus.get(gpu.pci_address)
    fault_began = card.faults[-1].since if card and card.faults else 0.0
    failing = {result.key for result in record.results if result.counts}
    excused = {
        key
        for each in step.conditions("probe")
        if (each.gpu, each.environment) == (record.gpu, record.environment)
        and _is_unrelated(each, fault_began)
        for key in each.cases
    }
    return record.probe not in QUICK_PROBES and failing <= excused


def _is_unrelated(failure: Condition, fault_began: float) -> bool:
    # An error that reads like the card's is too little to drain it, and too much to return it.
    if catalogue()[failure.cause].blame in ("hardware", "driver"):
        return False
    is_old_error = failure.since < fault_began and failure.cause == "unclassified"
    return failure.blame in ("stack", "host") or (failure.blame == "undetermined" and is_old_error)
