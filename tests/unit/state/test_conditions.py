"""The life of a condition: raised, renewed, escalated, expired and cleared, at given times and boots."""

import pytest

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.engine.readings import record_sample
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.state import Ledger
from gpuwatchd.state.conditions.clearing import clear_conditions
from gpuwatchd.state.conditions.transaction import Book

A, B = "0000:1a:00.0", "0000:1b:00.0"
HANG = finding("gpu_hang", gpu=A)
ECC = finding("ecc_uncorrectable", gpu=A)
QUIET_SECONDS = Settings().logs.quiet_period


class State:
    def __init__(self):
        self.ledger = Ledger()

    def at(self, now, boot="first"):
        return Book(self.ledger, now, boot)

    def pass_time(self, now, boot="first"):
        """Record a sample without GPUs, so that no reading decides anything."""
        record_sample(self.at(now, boot), (), HostSample(taken=now, gpus=(), boot_id=boot), Settings())

    def read(self, now, source, *findings, assessed=True):
        self.at(now).settle(source, findings, lambda _: assessed)

    @property
    def conditions(self):
        return list(self.ledger.conditions.values())

    @property
    def only(self):
        (condition,) = self.conditions
        return condition

    @property
    def history(self):
        return [(event.time, event.kind) for event in self.ledger.new_events]

    @property
    def failures(self):
        return sum(tally.value for tally in self.ledger.tallies.values() if tally.metric == "failures")


@pytest.fixture
def state():
    return State()


def test_a_renewed_condition_keeps_its_start_and_takes_the_new_summary(state):
    assert state.at(10).hold(HANG, "probe") is True
    assert state.at(20).hold(finding("gpu_hang", gpu=A, summary="again"), "probe") is False
    assert (state.only.since, state.only.last_seen, state.only.summary) == (10, 20, "again")
    assert (state.only.cleared_by, state.history) == (("probe",), [(10, "raised")])


@pytest.mark.parametrize(
    ("found", "source"),
    [
        (finding("gpu_hang", gpu=B), "probe"),
        (finding("gpu_hang", gpu=A, environment="other"), "probe"),
        (finding("gpu_hang", gpu=A, subject="gemm"), "probe"),
        (finding("crashed", gpu=A), "probe"),
        (HANG, "kernel"),
    ],
    ids=["gpu", "environment", "subject", "cause", "source"],
)
def test_what_makes_a_separate_condition(state, found, source):
    state.at(10).hold(HANG, "probe")
    assert state.at(20).hold(found, source) is True
    assert [each.since for each in state.conditions] == [10, 20]


@pytest.mark.parametrize("change", [{"severity": "critical"}, {"severity": "notice"}, {"blame": "hardware"}])
def test_a_change_of_severity_or_blame_is_an_event_of_the_same_condition(state, change):
    changed = finding("gpu_hang", gpu=A, **change)
    for now, found in ((10, HANG), (20, changed), (30, changed)):
        state.at(now).hold(found, "probe")
    assert (state.only.since, state.only.blame, state.only.severity) == (10, changed.blame, changed.severity)
    assert state.history == [(10, "raised"), (20, "raised")]


@pytest.mark.parametrize(
    ("details", "isolation"),
    [
        ({"stack": "old"}, "the mask"),
        ({"stack": "new"}, None),
        ({"stack": "old", "isolation": "bf16"}, "bf16"),
    ],
)
def test_the_result_of_isolate_lasts_as_long_as_its_stack(state, details, isolation):
    state.at(10).hold(HANG, "probe", stack="old", isolation="the mask")
    state.at(20).hold(HANG, "probe", **details)
    assert state.only.isolation == isolation


def test_an_overdue_recovery_escalates_once(state):
    state.at(10).hold(HANG, "kernel", escalates_at=40, cleared_by=("operator",))
    for now in (39, 40, 50):
        state.pass_time(now)
    assert (state.only.severity, state.only.since, state.only.escalates_at) == ("critical", 10, None)
    assert (state.only.cleared_by, state.history) == (("operator",), [(10, "raised"), (40, "raised")])


def test_a_renewal_without_a_deadline_cancels_the_escalation(state):
    state.at(10).hold(HANG, "kernel", escalates_at=40)
    state.at(20).hold(HANG, "kernel")
    state.pass_time(50)
    assert state.only.severity == "warning"


@pytest.mark.parametrize(
    ("details", "last_moment", "end", "reason"),
    [
        ({"expires_at": 60}, (59,), (60,), "it ran out"),
        ({"expires_at": 60, "escalates_at": 60}, (59,), (60,), "it ran out"),
        ({"cleared_by": ("quiet",)}, (QUIET_SECONDS,), (QUIET_SECONDS + 1,), f"{QUIET_SECONDS} without it"),
        ({"cleared_by": ("reboot",)}, (10**7,), (10**7, "second"), "a reboot"),
    ],
    ids=["expiry", "expiry before escalation", "quiet", "reboot"],
)
def test_time_or_a_reboot_ends_a_condition(state, details, last_moment, end, reason):
    state.at(0).hold(HANG, "kernel", **details)
    state.pass_time(*last_moment)
    assert state.only.severity == "warning"
    state.pass_time(*end)
    assert (state.conditions, state.history) == ([], [(0, "raised"), (end[0], "cleared")])
    assert state.ledger.new_events[-1].reason == reason


def test_the_quiet_period_starts_at_the_latest_occurrence(state):
    for now in (0, 100):
        state.at(now).hold(HANG, "kernel", cleared_by=("quiet",))
    state.pass_time(QUIET_SECONDS + 100)
    assert state.only.since == 0
    state.pass_time(QUIET_SECONDS + 101)
    assert state.conditions == []


@pytest.mark.parametrize(
    ("before", "after"),
    [("operator",) * 2, ("probe",) * 2, ("stack_change",) * 2, ("reset_then_probe", "probe")],
)
def test_other_conditions_outlast_time_and_reboots(state, before, after):
    state.at(0).hold(ECC, "probe", cleared_by=(before,))
    state.pass_time(10**7)
    assert state.only.cleared_by == (before,)
    state.pass_time(10**7, "second")
    assert (state.only.cleared_by, state.history) == ((after,), [(0, "raised")])


@pytest.mark.parametrize(
    ("cause", "source", "left"),
    [
        ("thermal_power", "telemetry", []),
        ("gpu_hang", "inventory", []),
        ("driver_init_failed", "stack", []),
        ("driver_init_failed", "inventory", [("probe",)]),
        ("firmware_error", "telemetry", [("probe",)]),
        ("ecc_uncorrectable", "telemetry", [("probe",)]),
    ],
)
def test_a_good_reading_clears_a_condition_unless_it_needs_a_probe(state, cause, source, left):
    state.read(10, source, finding(cause, gpu=A))
    raised = state.only
    state.read(20, source, assessed=False)
    state.read(30, "baseline")
    assert state.only == raised
    state.read(40, source)
    assert [each.cleared_by for each in state.conditions] == left


def test_a_reset_counter_counts_as_a_reset_for_every_source_on_that_gpu(state):
    for gpu in (A, B):
        state.at(10).hold(finding("ecc_uncorrectable", gpu=gpu), "kernel")
    state.read(10, "telemetry", ECC)
    state.read(20, "telemetry")
    assert {(each.gpu, each.source): each.cleared_by for each in state.conditions} == {
        (A, "kernel"): ("probe",),
        (A, "telemetry"): ("probe",),
        (B, "kernel"): ("reset_then_probe",),
    }


@pytest.mark.parametrize(("severity", "failures"), [("warning", 2), ("notice", 0)])
def test_a_bad_reading_is_counted_once_each_time_it_starts(state, severity, failures):
    hot = finding("thermal_power", gpu=A, severity=severity)
    for now, findings in enumerate(([hot], [hot], [], [hot])):
        state.read(now, "telemetry", *findings)
    assert (state.failures, state.only.since) == (failures, 3)
    assert state.history == [(0, "raised"), (2, "cleared"), (3, "raised")]


@pytest.mark.parametrize(
    ("first", "again", "source", "boot", "repeat"),
    [
        (HANG, HANG, "probe", "second", True),
        (HANG, HANG, "kernel", "second", True),
        (HANG, HANG, "probe", "first", False),
        (HANG, finding("gpu_hang", gpu=B), "probe", "second", False),
        (HANG, finding("gpu_hang", gpu=A, environment="other"), "probe", "second", False),
        (HANG, ECC, "probe", "second", False),
        (HANG, finding("gpu_hang", gpu=A, severity="notice"), "probe", "second", False),
        (finding("gpu_hang", gpu=A, severity="notice"), HANG, "probe", "second", False),
    ],
    ids=["same", "other source", "same boot", "gpu", "environment", "cause", "now a notice", "then a notice"],
)
def test_a_cleared_fault_that_returns_after_a_reboot_is_a_repeat(state, first, again, source, boot, repeat):
    state.at(10).hold(first, "probe")
    state.at(20).clear(state.only, "a passing probe")
    state.at(30, boot).hold(again, source)
    assert (state.only.since, state.only.repeat, state.ledger.new_events[-1].repeat) == (30, repeat, repeat)


def test_a_fault_that_outlasts_a_reboot_is_announced_as_a_repeat_once(state):
    for now, boot in ((10, "first"), (20, "second"), (30, "second")):
        state.at(now, boot).hold(HANG, "probe")
    assert [(event.time, event.repeat) for event in state.ledger.new_events] == [(10, False), (20, True)]
    assert (state.only.since, state.only.repeat) == (10, True)


@pytest.mark.parametrize(
    ("gpus", "causes", "left"),
    [
        ([], [], set()),
        ([A], [], {(B, "gpu_hang"), (None, "disk_full")}),
        ([], ["gpu_hang"], {(A, "crashed"), (None, "disk_full")}),
        ([A], ["gpu_hang"], {(A, "crashed"), (B, "gpu_hang"), (None, "disk_full")}),
    ],
)
def test_an_operator_clears_what_matches_and_is_named_in_the_history(state, gpus, causes, left):
    raised = {(A, "gpu_hang"), (A, "crashed"), (B, "gpu_hang"), (None, "disk_full")}
    for gpu, cause in raised:
        state.at(10).hold(finding(cause, gpu=gpu), "probe")
    clear_conditions(state.at(20), gpus, causes, by="ada", reason="reseated")
    assert {(each.gpu, each.cause) for each in state.conditions} == left
    assert {
        (e.gpu, e.cause, e.time, e.by, e.reason) for e in state.ledger.new_events if e.kind == "cleared"
    } == {(gpu, cause, 20, "ada", "reseated") for gpu, cause in raised - left}
