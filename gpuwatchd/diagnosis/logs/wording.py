"""Builds a finding from a rule's matches."""

from gpuwatchd.diagnosis.causes import catalogue, finding
from gpuwatchd.diagnosis.logs.counters import MatchCounter
from gpuwatchd.model.findings import Finding


def describe(counter: MatchCounter, *, from_probe: bool) -> Finding:
    rule = counter.rule
    cause = catalogue()[rule.cause]
    blame, severity, advice = cause.blame, rule.severity or cause.severity, rule.advice
    if from_probe:
        advice = cause.probe_advice or advice
        if blame == "workload":
            # A probe's inputs are valid. A GPU that another process filled is not unhealthy, though.
            blame = "undetermined"
            severity = "notice" if rule.cause == "out_of_memory" else "warning"
    elif blame == "undetermined":
        severity = "notice"
    summary = rule.summary or cause.summary
    return finding(
        rule.cause,
        gpu=counter.gpu,
        subject=counter.subject,
        summary=f"{summary}: {', '.join(counter.details)}" if counter.details else summary,
        evidence=[counter.evidence],
        advice=advice,
        blame=blame,
        severity=severity,
    )
