"""Making a finding of what a rule saw."""

from gpuwatchd.diagnosis.causes import catalogue, finding
from gpuwatchd.diagnosis.logs.counters import Tally
from gpuwatchd.model.findings import Finding


def describe(tally: Tally, *, from_probe: bool) -> Finding:
    rule = tally.rule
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
        gpu=tally.gpu,
        subject=tally.subject,
        summary=f"{summary}: {', '.join(tally.details)}" if tally.details else summary,
        evidence=[tally.evidence],
        advice=advice,
        blame=blame,
        severity=severity,
    )
