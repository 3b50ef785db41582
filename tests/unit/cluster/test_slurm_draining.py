"""What the health check does with each verdict and each state of the node."""

import pytest
from hypothesis import given, strategies

from gpuwatchd.cluster.slurm import draining
from gpuwatchd.cluster.slurm.node import Controller, parse_node
from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Hold
from tests.support.statuses import DRAINED_AT, A, B, found, gpu, status

OURS = f"gpuwatchd: gpu_lost on {A}"


def node(state="IDLE+DRAIN", reason=OURS, user="root"):
    first, *rest = reason.split("\n")
    lines = [f"   Reason={first} [{user}@{DRAINED_AT}]", *(f"          {line}" for line in rest)]
    head = ["NodeName=n1 CoresPerSocket=1", f"   State={state} ThreadsPerCore=1"]
    return parse_node("\n".join([*head, *(lines if reason else []), "   Comment=rack 4", ""]), "root")


def decide(verdict, drained, drain_on="failed"):
    return draining.decide(verdict, drained, PolicySettings(drain_on=drain_on))


FAILED = status("failed", found("gpu_lost", A))


def test_the_reason_names_each_critical_cause_with_its_cards():
    verdict = status(
        "failed",
        found("gpu_lost", B),
        found("gpu_lost", A),
        found("ecc_uncorrectable", f"{A}-mig1"),
        found("driver_mismatch", None),
        found("thermal_power", A, "warning"),
        found("selftest", A, source="selftest"),
        gpus=(gpu(A), gpu(f"{A}-mig1", parent=A), gpu(B)),
    )
    decision = decide(verdict, node("MIXED", ""))
    assert decision.action == "drain"
    assert decision.reason == (
        f"gpuwatchd: driver_mismatch on host; ecc_uncorrectable on {A}; gpu_lost on {A},{B}"
    )


@pytest.mark.parametrize("health", ["healthy", "degraded", "unknown"])
def test_only_a_failure_drains(health):
    assert decide(status(health), node("IDLE", "")).action == "none"


@pytest.mark.parametrize("verdict", [FAILED, status("healthy")], ids=["failed", "healthy"])
@pytest.mark.parametrize(
    "theirs",
    [
        node(reason="new disk"),
        node(reason=""),
        node(user="alice"),
        node(reason=f"{OURS} (ticket 7)"),
        node(reason=f"{OURS} : Reboot ASAP"),
        node(reason=f"{OURS}\nkeep it out"),
        node(reason="gpuwatchd: see me before resuming"),
        node("DOWN", "Not responding"),
        node("DOWN*", "Not responding"),
        node("MIXED+FAIL", "bad fan"),
    ],
)
def test_someone_elses_reason_is_neither_replaced_nor_lifted(verdict, theirs):
    assert decide(verdict, theirs).action == "none"


def test_its_own_reason_is_rewritten_only_when_the_faults_change():
    assert decide(FAILED, node()).action == "none"
    assert decide(status("failed", found("gpu_lost", B)), node()).action == "drain"


@pytest.mark.parametrize(
    "verdict",
    [
        status("healthy"),
        status("degraded", found("no_torch", A, "warning", "stack")),
        status("degraded", found("pcie_error", B, "warning")),
        status("healthy", gpus=(gpu(A), gpu(B, last_probed=1, waiting="busy"))),
        status("healthy", gpus=(gpu(A, state="partitioned", last_probed=None), gpu(f"{A}-mig1", parent=A))),
        status("healthy", holds=(Hold(name="job-1", gpu=B, by="slurm", since=0, slurm_job="1"),)),
    ],
)
def test_it_resumes_once_the_suspect_has_passed(verdict):
    assert decide(verdict, node("MIXED+DRAIN")).action == "resume"


@pytest.mark.parametrize(
    ("verdict", "doubt"),
    [
        (status("healthy", gpus=(gpu(A, last_probed=DRAINED_AT - 1), gpu(B))), "since the drain"),
        (status("healthy", gpus=(gpu(A, waiting="a job arrived"), gpu(B))), "since the drain"),
        (status("degraded", gpus=(gpu(A), gpu(B, missing_evidence="not probed yet"))), "not verified"),
        (status("degraded", found("gpu_hang", A, "warning", "driver")), "still has gpu_hang"),
        (status("degraded", found("wrong_result", A, "warning", "undetermined")), "still has"),
        (status("healthy", gpus=(gpu(B),)), "no longer watched"),
        (status("healthy", gpus=(gpu("cpu", vendor="cpu"),)), "no GPU"),
        (status("healthy", holds=(Hold(name="alice", gpu=B, by="alice", since=0),)), "operator"),
    ],
)
def test_it_does_not_resume_on_less(verdict, doubt):
    decision = decide(verdict, node())
    assert decision.action == "none"
    assert doubt in decision.reason


def test_a_fault_of_the_host_needs_every_gpu_to_pass():
    drained = node(reason="gpuwatchd: driver_mismatch on host")
    assert decide(status("healthy", gpus=(gpu(A), gpu(B, last_probed=1))), drained).action == "none"
    assert decide(status("healthy"), drained).action == "resume"


@pytest.mark.parametrize(
    "state", ["DOWN+DRAIN", "IDLE+DRAIN+REBOOT_REQUESTED", "IDLE+DRAIN+INVALID_REG", "IDLE*+DRAIN"]
)
def test_a_node_that_is_more_than_drained_stays_so(state):
    assert decide(status("healthy"), node(state)).action == "none"


@given(strategies.text(min_size=1), strategies.text())
def test_any_text_gives_a_plain_reason_that_it_knows_again(cause, place):
    verdict = status("failed", found(cause, place))
    reason = decide(verdict, node("IDLE", "")).reason
    assert set(reason) <= set("abcdefghijklmnopqrstuvwxyz0123456789_:.,; ")
    assert "already drained" in decide(verdict, node(reason=reason)).reason


@pytest.mark.parametrize("name", [None, "", "ALL", "all", "n[1-4]", "n1,n2", "-o", "n1 state=down"])
def test_it_acts_on_one_node_or_none(name):
    with pytest.raises(UsageError, match="node"):
        Controller("scontrol", name)


def test_a_warning_that_was_pinned_on_the_card_drains_only_under_the_hardware_policy():
    verdict = status("degraded", found("hsa_exception", A, "warning", source="probe", pinned=True))
    assert decide(verdict, node("IDLE", "")).action == "none"
    reason = decide(verdict, node("IDLE", ""), "hardware").reason
    assert reason == f"gpuwatchd: hsa_exception on {A}"
    assert "already drained" in decide(verdict, node(reason=reason), "hardware").reason
    assert decide(status("healthy"), node(reason=reason), "hardware").action == "resume"


@pytest.mark.parametrize(
    "warning",
    [
        found("hsa_exception", A, "warning", "stack", "probe"),
        found("hsa_exception", A, "warning", "undetermined", "probe"),
        found("hsa_exception", A, "notice", source="probe", pinned=True),
        found("gpu_hang", A, "warning", "driver", "probe"),
        found("thermal_power", A, "warning", source="telemetry"),
        found("performance_drop", A, "warning", source="burn"),
        found("ecc_uncorrectable", A, "warning", source="probe"),
        found("ecc_correctable", A, "warning", source="kernel"),
        found("network_fabric", None, "warning", "host", "telemetry"),
        found("selftest", A, "warning", source="selftest"),
    ],
)
def test_no_other_warning_drains_under_it(warning):
    assert decide(status("degraded", warning), node("IDLE", ""), "hardware").action == "none"
