"""The life of a condition: raised, renewed, escalated, expired and cleared, at given times and boots."""

import pytest

from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.state import State
from gpuwatchd.state.conditions.evidence import KernelLogRead, OperatorCleared, Sampled
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.transaction import Transaction

A, B = "0000:1a:00.0", "0000:1b:00.0"
HANG = finding("gpu_hang", gpu=A)
ECC = finding("ecc_uncorrectable", gpu=A)
QUIET_SECONDS = Settings().logs.quiet_period


class Timeline:
    def __init__(self):
        self.state = State()

    def at(self, now, boot="first"):
        return Step(self.state, now, boot)

    def apply(self, now, evidence, boot="first"):
        Transaction(self.state, now, boot).apply(evidence)

    def pass_time(self, now, boot="first"):
        """Record a sample without GPUs and an empty kernel log, so that no reading decides anything."""
        self.apply(now, Sampled(HostSample(taken=now, gpus=(), boot_id=boot), Settings()), boot)
        self.apply(
            now, KernelLogRead(lines=(), at_end=True, gpus=(), uptime_seconds=None, settings=Settings()), boot
        )

    def read(self, now, source, *findings, assessed=True):
        self.at(now).follow_readings(source, findings, lambda _: assessed)

    @property
    def conditions(self):
        return list(self.state.conditions.values())

    @property
    def only(self):
        (condition,) = self.conditions
        return condition

    @property
    def history(self):
        return [(event.time, event.kind) for event in self.state.new_events]

    @property
    def failures(self):
        return sum(counter.value for counter in self.state.tallies.values() if counter.metric == "failures")


@pytest.fixture
def timeline():
    return Timeline()


def test_a_renewed_condition_keeps_its_start_and_takes_the_new_summary(timeline):
    assert timeline.at(10).raise_condition(HANG, "probe") is True
    assert timeline.at(20).raise_condition(finding("gpu_hang", gpu=A, summary="again"), "probe") is False
    assert (timeline.only.since, timeline.only.last_seen, timeline.only.summary) == (10, 20, "again")
    assert (timeline.only.cleared_by, timeline.history) == (("probe",), [(10, "raised")])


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
def test_what_makes_a_separate_condition(timeline, found, source):
    timeline.at(10).raise_condition(HANG, "probe")
    assert timeline.at(20).raise_condition(found, source) is True
    assert [each.since for each in timeline.conditions] == [10, 20]


@pytest.mark.parametrize("change", [{"severity": "critical"}, {"severity": "notice"}, {"blame": "hardware"}])
def test_a_change_of_severity_or_blame_is_an_event_of_the_same_condition(timeline, change):
    changed = finding("gpu_hang", gpu=A, **change)
    for now, found in ((10, HANG), (20, changed), (30, changed)):
        timeline.at(now).raise_condition(found, "probe")
    assert (timeline.only.since, timeline.only.blame, timeline.only.severity) == (
        10,
        changed.blame,
        changed.severity,
    )
    assert timeline.history == [(10, "raised"), (20, "raised")]


@pytest.mark.parametrize(
    ("details", "isolation"),
    [
        ({"stack": "old"}, "the mask"),
        ({"stack": "new"}, None),
        ({"stack": "old", "isolation": "bf16"}, "bf16"),
    ],
)
def test_the_result_of_isolate_lasts_as_long_as_its_stack(timeline, details, isolation):
    timeline.at(10).raise_condition(HANG, "probe", stack="old", isolation="the mask")
    timeline.at(20).raise_condition(HANG, "probe", **details)
    assert timeline.only.isolation == isolation


def test_an_overdue_recovery_escalates_once(timeline):
    timeline.at(10).raise_condition(HANG, "kernel", escalates_at=40, cleared_by=("operator",))
    for now in (39, 40, 50):
        timeline.pass_time(now)
    assert (timeline.only.severity, timeline.only.since, timeline.only.escalates_at) == ("critical", 10, None)
    assert (timeline.only.cleared_by, timeline.history) == (("operator",), [(10, "raised"), (40, "raised")])


def test_a_renewal_without_a_deadline_cancels_the_escalation(timeline):
    timeline.at(10).raise_condition(HANG, "kernel", escalates_at=40)
    timeline.at(20).raise_condition(HANG, "kernel")
    timeline.pass_time(50)
    assert timeline.only.severity == "warning"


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
def test_time_or_a_reboot_ends_a_condition(timeline, details, last_moment, end, reason):
    timeline.at(0).raise_condition(HANG, "kernel", **details)
    timeline.pass_time(*last_moment)
    assert timeline.only.severity == "warning"
    timeline.pass_time(*end)
    assert (timeline.conditions, timeline.history) == ([], [(0, "raised"), (end[0], "cleared")])
    assert timeline.state.new_events[-1].reason == reason


def test_the_quiet_period_starts_at_the_latest_occurrence(timeline):
    for now in (0, 100):
        timeline.at(now).raise_condition(HANG, "kernel", cleared_by=("quiet",))
    timeline.pass_time(QUIET_SECONDS + 100)
    assert timeline.only.since == 0
    timeline.pass_time(QUIET_SECONDS + 101)
    assert timeline.conditions == []


@pytest.mark.parametrize(
    ("before", "after"),
    [("operator",) * 2, ("probe",) * 2, ("stack_change",) * 2, ("reset_then_probe", "probe")],
)
def test_other_conditions_outlast_time_and_reboots(timeline, before, after):
    timeline.at(0).raise_condition(ECC, "probe", cleared_by=(before,))
    timeline.pass_time(10**7)
    assert timeline.only.cleared_by == (before,)
    timeline.pass_time(10**7, "second")
    assert (timeline.only.cleared_by, timeline.history) == ((after,), [(0, "raised")])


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
def test_a_good_reading_clears_a_condition_unless_it_needs_a_probe(timeline, cause, source, left):
    timeline.read(10, source, finding(cause, gpu=A))
    raised = timeline.only
    timeline.read(20, source, assessed=False)
    timeline.read(30, "baseline")
    assert timeline.only == raised
    timeline.read(40, source)
    assert [each.cleared_by for each in timeline.conditions] == left


def test_a_reset_counter_counts_as_a_reset_for_every_source_on_that_gpu(timeline):
    for gpu in (A, B):
        timeline.at(10).raise_condition(finding("ecc_uncorrectable", gpu=gpu), "kernel")
    timeline.read(10, "telemetry", ECC)
    timeline.read(20, "telemetry")
    assert {(each.gpu, each.source): each.cleared_by for each in timeline.conditions} == {
        (A, "kernel"): ("probe",),
        (A, "telemetry"): ("probe",),
        (B, "kernel"): ("reset_then_probe",),
    }


@pytest.mark.parametrize(("severity", "failures"), [("warning", 2), ("notice", 0)])
def test_a_bad_reading_is_counted_once_each_time_it_starts(timeline, severity, failures):
    hot = finding("thermal_power", gpu=A, severity=severity)
    for now, findings in enumerate(([hot], [hot], [], [hot])):
        timeline.read(now, "telemetry", *findings)
    assert (timeline.failures, timeline.only.since) == (failures, 3)
    assert timeline.history == [(0, "raised"), (2, "cleared"), (3, "raised")]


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
def test_a_cleared_fault_that_returns_after_a_reboot_is_a_repeat(
    timeline, first, again, source, boot, repeat
):
    timeline.at(10).raise_condition(first, "probe")
    timeline.at(20).clear(timeline.only, "a passing probe")
    timeline.at(30, boot).raise_condition(again, source)
    assert (timeline.only.since, timeline.only.repeat, timeline.state.new_events[-1].repeat) == (
        30,
        repeat,
        repeat,
    )


def test_a_fault_that_outlasts_a_reboot_is_announced_as_a_repeat_once(timeline):
    for now, boot in ((10, "first"), (20, "second"), (30, "second")):
        timeline.at(now, boot).raise_condition(HANG, "probe")
    assert [(event.time, event.repeat) for event in timeline.state.new_events] == [(10, False), (20, True)]
    assert (timeline.only.since, timeline.only.repeat) == (10, True)


@pytest.mark.parametrize(
    ("gpus", "causes", "left"),
    [
        ([], [], set()),
        ([A], [], {(B, "gpu_hang"), (None, "disk_full")}),
        ([], ["gpu_hang"], {(A, "crashed"), (None, "disk_full")}),
        ([A], ["gpu_hang"], {(A, "crashed"), (B, "gpu_hang"), (None, "disk_full")}),
    ],
)
def test_an_operator_clears_what_matches_and_is_named_in_the_history(timeline, gpus, causes, left):
    raised = {(A, "gpu_hang"), (A, "crashed"), (B, "gpu_hang"), (None, "disk_full")}
    for gpu, cause in raised:
        timeline.at(10).raise_condition(finding(cause, gpu=gpu), "probe")
    timeline.apply(20, OperatorCleared(gpus=gpus, causes=causes, by="ada", reason="reseated"))
    assert {(each.gpu, each.cause) for each in timeline.conditions} == left
    assert {
        (e.gpu, e.cause, e.time, e.by, e.reason) for e in timeline.state.new_events if e.kind == "cleared"
    } == {(gpu, cause, 20, "ada", "reseated") for gpu, cause in raised - left}
