"""Running this node's side of one pair: a process for each GPU, under the pair's deadline."""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatchd.cluster.netcheck.launch import Launch
from gpuwatchd.cluster.netcheck.local_node import LocalNode, interface_towards
from gpuwatchd.cluster.netcheck.records import Arrival, Side, SideOutcome
from gpuwatchd.cluster.netcheck.store import store_address
from gpuwatchd.cluster.netcheck.worker import Worker
from gpuwatchd.config.durations import Duration
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.diagnosis.worker_failures import diagnose_failure, plain
from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import CPU
from gpuwatchd.model.text import printable
from gpuwatchd.probing.pinning import target, vendor_descriptions, visibility_variables

_GPU_BYTES, _CPU_BYTES = 256 << 20, 8 << 20
_POLL_SECONDS = 0.05
_PARTNER_POLL_SECONDS = 1.0
# NCCL and RCCL name each connection's transport only at this level. They buffer standard output, so
# a worker that hangs or is killed would take the last lines with it.
_NCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": None, "NCCL_DEBUG_FILE": "/dev/stderr"}
_CONNECTION = re.compile(r"\bvia NET/([\w -]{1,40})/[0-9]+(?:\([0-9]+\))?(/GDRDMA)?")
_NETWORK = re.compile(r"CCL INFO Using network ([\w -]{1,40})")
_WRONG_SUM_ADVICE = (
    "Distrust the jobs that have run across this node. Run `gpuwatchd check --level full` on it; if its GPUs "
    "pass, suspect its adapters and their PCIe path, and read their error counters in `gpuwatchd status`."
)


@dataclass(frozen=True, kw_only=True)
class Participant:
    """This node, and how it runs its side of a pair."""

    launch: Launch
    node: LocalNode
    environment: Environment
    classifier: Classifier
    # For a node or a process to start; and for a pair to finish, once its processes have met.
    wait: Duration
    timeout: Duration

    def run_side(
        self,
        name: str,
        partner_rank: int,
        partner: Arrival,
        size_bytes: int | None,
        gave_up: Callable[[], bool],
    ) -> Side:
        """`name` is the pair's and its round's. `gave_up` says whether the partner has stopped trying."""
        gpus = self.node.gpus
        own, theirs = max(1, len(gpus)), max(1, len(partner.gpus))
        request = {
            "task": "pair",
            "store": store_address(self.launch, 2 * (self.wait + self.timeout), name),
            "size": own + theirs,
            "bytes": size_bytes or (_GPU_BYTES if gpus else _CPU_BYTES),
            "target": target(*gpus or [CPU]),
            "vendors": vendor_descriptions(),
        }
        first, variables = theirs if partner_rank < self.launch.rank else 0, self._variables(partner)
        workers: list[Worker] = []
        try:
            for local in range(own):
                ranks = {"rank": first + local, "local_rank": local}
                workers.append(Worker(self.environment, request | ranks, variables))
            outcome, detail, culprit = self._follow(workers, gave_up)
        finally:
            with ThreadPoolExecutor(own) as pool:
                list(pool.map(Worker.stop, workers))
        return self._side(workers, outcome, detail, culprit)

    def _variables(self, partner: Arrival) -> dict[str, str | None]:
        if self.node.gpus:
            return visibility_variables(*self.node.gpus) | _NCCL_LOGGING
        # The node may have GPUs that are not the job's.
        variables: dict[str, str | None] = {vendor.visibility.variable: "" for vendor in all_vendors()}
        if "GLOO_SOCKET_IFNAME" not in os.environ | self.environment.variables:
            variables["GLOO_SOCKET_IFNAME"] = interface_towards(partner, self.launch)
        return variables

    def _follow(
        self, workers: Sequence[Worker], gave_up: Callable[[], bool]
    ) -> tuple[SideOutcome, str, Worker]:
        """Wait for the end. Return what it was, and the worker that shows it best."""
        began = asked = time.monotonic()
        met, partner_gave_up = None, False
        while True:
            for worker in workers:
                worker.listen(_POLL_SECONDS / len(workers))
            now, unfinished = time.monotonic(), [each for each in workers if "result" not in each.said]
            if not unfinished:
                return "passed", "", workers[0]
            if dead := next((each for each in unfinished if each.has_ended), None):
                return "error", "", dead
            if met is None and any("met" in each.said for each in workers):
                met = now
            starting = [each for each in workers if "ready" not in each.said]
            if starting and now - began > self.wait:
                # Not yet a fault of its own, since a slow file server does this too. It is tried again.
                return "hung", f"a process did not start within {self.wait}", starting[0]
            if met is not None and now - met > self.timeout:
                return "hung", f"the all-reduces did not finish within {self.timeout}", unfinished[0]
            if met is None and now - began > 2 * self.wait:
                return "gave_up", "", unfinished[0]
            # One that is still starting goes on, to show whether it can.
            if not starting and now - asked > _PARTNER_POLL_SECONDS:
                # Acted on a poll late, so that what the partner's end did to this side has been seen too.
                if partner_gave_up:
                    return "gave_up", "", unfinished[0]
                partner_gave_up = gave_up()
                asked = now

    def _side(self, workers: Sequence[Worker], outcome: SideOutcome, detail: str, culprit: Worker) -> Side:
        is_gpu = bool(self.node.gpus)
        results = [each.said["result"] for each in workers if "result" in each.said]
        transports = read_transports("\n".join(each.output for each in workers)) if is_gpu else ("TCP",)
        places = [gpu.id for gpu in self.node.gpus] or ["the CPU"]
        wrong = [
            f"on {place}, {each.said['result'].wrong}"
            for place, each in zip(places, workers, strict=True)
            if "result" in each.said and each.said["result"].wrong
        ]
        if wrong:
            summary = "An all-reduce finished, but its sums are wrong"
            found = finding("wrong_result", summary=summary, evidence=wrong[:3], advice=_WRONG_SUM_ADVICE)
            return Side(outcome="wrong_sum", detail=printable(wrong[0]), transports=transports, finding=found)
        if len(results) == len(workers):
            rate = min(each.bytes_per_second or 0.0 for each in results)
            return Side(outcome="passed", bytes_per_second=rate, transports=transports)
        if outcome == "error":
            return replace(self._after_death(culprit), transports=transports)
        root = self.classifier.classify(culprit.output, source="probe").root
        hang = finding("collective_error", summary="A test between two nodes hung", evidence=[detail])
        told = plain(root) if root else hang if outcome == "hung" else None
        return Side(outcome=outcome, detail=detail, transports=transports, finding=told)

    def _after_death(self, worker: Worker) -> Side:
        death, raised = worker.death(), worker.said.get("failed")
        found = diagnose_failure(
            self.classifier,
            "error" if raised else "crash",
            death,
            worker.output,
            on_gpu=bool(self.node.gpus),
            cause=raised.cause if raised else None,
        )
        outcome: SideOutcome = "error" if "ready" in worker.said else "not_started"
        return Side(outcome=outcome, detail=printable(death, 300), finding=found)


def read_transports(output: str) -> tuple[str, ...]:
    """The transports between nodes that NCCL's log names, such as "IB/GDRDMA" or "Socket"."""
    named = {"".join(match) for match in _CONNECTION.findall(output)} or set(_NETWORK.findall(output))
    return tuple(sorted(name.strip() for name in named))[:8]
