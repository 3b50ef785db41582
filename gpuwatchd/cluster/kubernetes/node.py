"""Bringing a node's condition and taint into line with the host's verdict. No pod is ever touched."""

import time
from datetime import datetime, timezone
from typing import Any

from gpuwatchd.cluster.brake import GpuNode, reconsider, take_out
from gpuwatchd.cluster.kubernetes.api import Conflict, Node, NodeApi, NodeCondition
from gpuwatchd.cluster.node_verdict import NodeVerdict
from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.diagnosis.draining import drain_faults, reason_to_stay_out
from gpuwatchd.model.status import HostStatus

CONDITION = "GPUProblem"
TAINT = "gpuwatchd/gpu-problem"
# A taint's value is too short for the cards' addresses, which decide when it is lifted.
FAULTS_ANNOTATION = "gpuwatchd/tainted-for"

_CONDITION_STATUS = {"problem": "True", "ok": "False", "unknown": "Unknown"}
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
_ATTEMPTS = 5


def keep_condition(api: NodeApi, verdict: NodeVerdict) -> Node:
    now, status = _now(), _CONDITION_STATUS[verdict.state]
    before = _condition_of(api.get())
    since = before.last_transition_time if before and before.status == status else None
    return api.set_condition(
        NodeCondition(CONDITION, status, verdict.reason, verdict.message, since or now, now)
    )


def keep_taint(
    api: NodeApi, node: Node, status: HostStatus, verdict: NodeVerdict, policy: PolicySettings
) -> str | None:
    """Set, reword or lift the taint of `node`. Return the brake's reason, if it forbids a taint."""
    cluster, tainted = _Cluster(api, verdict), tainted_since(node)
    faults = node.metadata.annotations.get(FAULTS_ANNOTATION, "")
    if tainted is None:
        return take_out(cluster, policy) if verdict.state == "problem" else None
    if verdict.state == "problem" and faults == verdict.message:
        return reconsider(cluster, policy, drain_faults(status.findings, policy))
    if verdict.state == "problem":
        cluster.take_out()
    elif verdict.state == "ok" and not reason_to_stay_out(status, faults, tainted):
        cluster.put_back()
    return None


class _Cluster:
    """Kubernetes as the brake sees it. Its GPU nodes are those on which gpuwatchd keeps the condition."""

    def __init__(self, api: NodeApi, verdict: NodeVerdict) -> None:
        self.node = api.name
        self._api = api
        self._verdict = verdict

    def nodes(self) -> list[GpuNode]:
        watched = (node for node in self._api.list() if _condition_of(node) or _taint_of(node))
        return [GpuNode(node.metadata.name, frozenset(), tainted_since(node)) for node in watched]

    def take_out(self) -> None:
        taint = {"key": TAINT, "value": self._verdict.reason, "effect": "NoSchedule", "timeAdded": _now()}
        self._replace_own([taint], self._verdict.message)

    def put_back(self) -> None:
        self._replace_own([], None)

    def _replace_own(self, own: list[dict[str, str]], faults: str | None) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            node = self._api.get()
            others = [taint for taint in node.spec.taints if not _is_ours(taint)]
            try:
                self._api.set_taints(node, others + own, {FAULTS_ANNOTATION: faults})
                return
            except Conflict:
                if not attempts_left:
                    raise


def _condition_of(node: Node) -> NodeCondition | None:
    return next((each for each in node.status.conditions if each.type == CONDITION), None)


def _is_ours(taint: dict[str, Any]) -> bool:
    return (taint.get("key"), taint.get("effect")) == (TAINT, "NoSchedule")


def _taint_of(node: Node) -> dict[str, Any] | None:
    return next(filter(_is_ours, node.spec.taints), None)


def tainted_since(node: Node) -> int | None:
    """None without our taint, and 0 for one that was set by hand and has no time."""
    taint = _taint_of(node)
    if taint and (added := taint.get("timeAdded")):
        return int(datetime.strptime(added, _TIME_FORMAT).timestamp())
    return 0 if taint else None


def _now() -> str:
    return datetime.fromtimestamp(int(time.time()), timezone.utc).isoformat()
