"""A host's verdict in one line, for a node condition or a plugin. It has no text from a log or a device."""

from typing import Literal, NamedTuple

from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.diagnosis.draining import describe_faults, drain_faults
from gpuwatchd.model.status import HostStatus


class NodeVerdict(NamedTuple):
    """Whether the policy takes a host out of service, and why."""

    state: Literal["ok", "problem", "unknown"]
    # The gravest cause, or one word if there is none.
    reason: str
    message: str


def node_verdict(status: HostStatus, policy: PolicySettings) -> NodeVerdict:
    # Findings are listed gravest first.
    if faults := drain_faults(status.findings, policy):
        return NodeVerdict("problem", faults[0].cause, describe_faults(faults, status))
    warnings = [each for each in status.findings if each.severity == "warning" and each.source != "selftest"]
    unverified = sum(gpu.missing_evidence is not None for gpu in status.gpus)
    has_gpus = any(gpu.vendor != "cpu" for gpu in status.gpus)
    parts = [f"degraded by {describe_faults(warnings, status)}"] if warnings else []
    if not has_gpus or unverified or status.health == "unknown":
        gap = f"{unverified} of {len(status.gpus)} GPUs are not verified" if has_gpus else "no GPU is known"
        return NodeVerdict(
            "unknown", warnings[0].cause if warnings else "NotVerified", "; ".join([gap, *parts])
        )
    if warnings:
        return NodeVerdict("ok", warnings[0].cause, parts[0])
    return NodeVerdict("ok", "Healthy", "every GPU is healthy")
