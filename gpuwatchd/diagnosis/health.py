"""Derives health from conditions, and decides whether stored probe results still count as evidence."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.findings import HEALTH_STATES, Health
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition, ProbeRecord
from gpuwatchd.worker.cases import LAYERS_PROBE, REVISION


def health_of(conditions: Iterable[Condition], *, has_evidence: bool) -> Health:
    severities = {condition.severity for condition in conditions if condition.source != "selftest"}
    if "critical" in severities:
        return "failed"
    if "warning" in severities:
        return "degraded"
    return "healthy" if has_evidence else "unknown"


def worst(states: Iterable[Health]) -> Health:
    return max(states, key=HEALTH_STATES.index, default="unknown")


def stack_fingerprint(
    gpu: Gpu, kernel: str | None, environment: Environment, software: Software | None
) -> str:
    """A hash of the stack. When it changes, earlier passes stop being evidence about what users get."""
    versions = software and software.versions
    parts = (kernel, gpu.driver, gpu.vbios, environment.argv, sorted(environment.variables.items()), versions)
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def missing_probe_evidence(
    records: Sequence[ProbeRecord | None], boot_id: str | None, stack: str
) -> str | None:
    """Why one environment's records, one for each required probe, are not current evidence; else None."""
    present = [record for record in records if record and record.stack]
    if len(present) < len(records):
        return "not probed yet"
    if any(record.boot_id not in (boot_id, "") for record in present):
        return "not probed since boot"
    if any(record.stack != stack for record in present):
        return "not probed since the stack changed"
    if any(record.boot_id == "" for record in present):
        return "not probed since a reboot, a fault or a new driver load"
    return None


def predates_layers(records: Mapping[str, ProbeRecord | None]) -> bool:
    """Whether these records, by probe, are from a release without the layers probe.

    Upgrading gpuwatchd must not make a GPU's health unknown while a job keeps it busy for days.
    """
    results = [result for record in records.values() if record for result in record.results]
    revisions = {result.revision for result in results if result.outcome == "pass"}
    return records.get(LAYERS_PROBE, True) is None and max(revisions, default=REVISION) < REVISION


def passed(records: Sequence[ProbeRecord | None]) -> bool:
    outcomes = {record.outcome for record in records if record}
    return outcomes - {"skipped"} == {"pass"}
