"""Slurm's health check: drains or resumes the node according to the running daemon's verdict."""

import contextlib

from gpuwatchd.cluster.brake import GpuNode, brake, reconsider, take_out
from gpuwatchd.cluster.slurm.draining import Decision, decide, is_drained_by_us
from gpuwatchd.cluster.slurm.node import Controller
from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.draining import drain_faults
from gpuwatchd.model.status import HostStatus
from gpuwatchd.state.brake import note_brake
from gpuwatchd.state.storage.opening import open_store


def check_health(
    configuration: Configuration, status: HostStatus, controller: Controller, *, resume: bool, dry_run: bool
) -> Decision:
    policy = configuration.settings.policy
    faults = drain_faults(status.findings, policy)
    # Every node runs this at the same moment, so do not query the controller when no action can follow.
    if not faults and (status.health == "unknown" or not resume):
        return Decision("none", f"the verdict is {status.health}")
    node = controller.show()
    decision = decide(status, node, policy)
    slurm, is_out = _Slurm(controller, decision.reason), is_drained_by_us(node)
    is_new_drain = decision.action == "drain" and not is_out
    if dry_run:
        return _unless_refused(decision, brake(slurm.nodes(), slurm.node, policy) if is_new_drain else None)
    refusal = None
    if is_new_drain:
        refusal = take_out(slurm, policy)
    elif decision.action == "drain":
        controller.drain(decision.reason)
    elif decision.action == "resume":
        controller.undrain()
    elif faults and is_out:
        refusal = reconsider(slurm, policy, faults)
    if refusal or status.drain_withheld:
        with contextlib.closing(open_store(configuration)) as store:
            note_brake(store, refusal)
    return _unless_refused(decision, refusal)


def _unless_refused(decision: Decision, refusal: str | None) -> Decision:
    return Decision("none", refusal, withheld=True) if refusal else decision


class _Slurm:
    """Slurm as the brake sees it."""

    def __init__(self, controller: Controller, reason: str) -> None:
        self.node = controller.node
        self._controller = controller
        self._reason = reason

    def nodes(self) -> list[GpuNode]:
        nodes = self._controller.show_all()
        # Where Slurm is not told of this node's GPUs, any node may have some.
        is_told = any(each.has_gpus for each in nodes if each.name == self.node)
        return [
            GpuNode(each.name, each.partitions, each.reason_time if is_drained_by_us(each) else None)
            for each in nodes
            if "FUTURE" not in each.states and (each.has_gpus or not is_told or is_drained_by_us(each))
        ]

    def take_out(self) -> None:
        self._controller.drain(self._reason)

    def put_back(self) -> None:
        if is_drained_by_us(self._controller.show()):
            self._controller.undrain()
