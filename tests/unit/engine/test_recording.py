"""What time, reboots and moved cards do to the state."""

import pytest
from msgspec.structs import replace

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.kernel_events import clearing_of
from gpuwatchd.engine.status import HealthReport
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Hold
from gpuwatchd.model.state import State
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.state.conditions.evidence import KernelLogRead, Sampled
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.inventory import expected_gpus
from gpuwatchd.state.resuming import expire_pauses, pauses_without_job
from gpuwatchd.state.storms import close_storms, note_occurrences
from gpuwatchd.state.transaction import Transaction
from tests.support.doubles.sysfs import Sysroot

A, B = "0000:1a:00.0", "0000:1b:00.0"


def card(slot, uuid="GPU-1", **details):
    return Gpu(id=slot, vendor="nvidia", name="A100", uuid=uuid, on_bus=True, **details)


def look(state, *gpus, now=0, boot="boot"):
    sample = HostSample(taken=now, gpus=gpus, boot_id=boot)
    transaction = Transaction(state, now, boot)
    transaction.apply(Sampled(sample, Settings()))
    listed = expected_gpus(state, sample)
    transaction.apply(
        KernelLogRead(lines=(), at_end=True, gpus=listed, uptime_seconds=None, settings=Settings())
    )
    shown = {gpu.id for gpu in listed}
    return {(each.gpu, each.cause): each.severity for each in state.conditions.values() if each.gpu in shown}


def with_condition(cause, source="probe", gpus=None, on=A, **details):
    state = State()
    look(state, *(gpus or [card(A)]))
    found = finding(cause, gpu=on)
    Step(state, 0, "boot").raise_condition(found, source, cleared_by=clearing_of(found), **details)
    return state


def test_a_moved_card_keeps_its_record_and_its_old_slot_is_not_missed():
    assert look(with_condition("silent_corruption"), card(B)) == {(B, "silent_corruption"): "critical"}


def test_swapped_cards_keep_their_own_records():
    state = with_condition("silent_corruption", gpus=[card(A), card(B, "GPU-2")])
    assert list(look(state, card(A, "GPU-2"), card(B))) == [(B, "silent_corruption")]


def test_a_new_card_starts_fresh_and_the_old_one_is_known_when_it_returns():
    state = with_condition("silent_corruption")
    assert look(state, card(A, "GPU-2")) == {}
    assert list(look(state, card(A, "GPU-2"), card(B))) == [(B, "silent_corruption")]


def test_a_card_without_a_driver_is_still_the_same_card():
    state = with_condition("silent_corruption")
    assert len(look(state, card(A, None, state="no_driver"))) == 2
    assert list(look(state, card(A))) == [(A, "silent_corruption")]


def test_partitions_come_and_go_but_their_corruption_stays_with_the_card():
    instance = replace(card(f"{A}-mig1.0", "MIG-1"), parent=A)
    state = with_condition("silent_corruption", gpus=[card(A, state="partitioned"), instance], on=instance.id)
    assert list(look(state, card(A))) == [(A, "silent_corruption")]


@pytest.mark.parametrize(
    ("cause", "holds_at", "gone_at", "boot"),
    [
        ("gpu_lost", 200, 400, "boot"),
        ("pcie_error", 80_000, 90_000, "boot"),
        ("interconnect_error", 10, 20, "next"),
    ],
)
def test_a_kernel_condition_ends_as_its_cause_says(cause, holds_at, gone_at, boot):
    state = with_condition(cause, "kernel")
    assert list(look(state, card(A), now=holds_at)) == [(A, cause)]
    assert look(state, card(A), now=gone_at, boot=boot) == {}


def test_a_reset_that_never_ends_turns_critical():
    state = with_condition("gpu_hang", "kernel", escalates_at=30)
    assert [look(state, card(A), now=now)[A, "gpu_hang"] for now in (29, 31, 60)] == [
        "warning",
        "critical",
        "critical",
    ]


def test_a_driver_call_that_stays_stuck_turns_critical():
    state = State()
    severities = [
        look(state, card(A, state="hung"), now=now)[A, "gpu_hang"] for now in (0, 15, 30, 100, 115, 130)
    ]
    assert severities == ["warning"] * 5 + ["critical"]


def test_the_history_adds_up_to_a_storms_count():
    state = State()
    for now in range(0, 200, 10):
        close_storms(Transaction(state, now, "boot"))
        note_occurrences(
            Transaction(state, now, "boot"), "kernel", [replace(finding("launch_failure"), count=5)]
        )
    close_storms(Transaction(state, 300, "boot"))
    assert [event.finding.count for event in state.new_events] == [5, 25, 30, 30, 10]


def test_a_slurm_jobs_hold_ends_with_the_job(tmp_path):
    root = Sysroot(tmp_path)
    root.write("sys/fs/cgroup/system.slice/slurmstepd.scope/job_1/cgroup.procs", "")
    root.write("proc/50/comm", "slurmstepd")
    root.write("proc/50/cmdline", "slurmstepd: [22.batch]")
    state = State(
        holds={
            f"{job}|": Hold(name=job, by="root", since=0, slurm_job=job, boot_id="boot")
            for job in ("1", "2", "22")
        }
    )
    for now, left in ((30, ["1", "2", "22"]), (90, ["1", "22"])):
        expire_pauses(
            Transaction(state, now, "boot"), pauses_without_job(list(state.holds.values()), tmp_path)
        )
        assert [hold.name for hold in state.holds.values()] == left


def test_a_gpu_without_readings_is_not_healthy_on_passive_evidence():
    configuration = load_configuration(Overrides(config="/dev/null"))

    def health(readings):
        sample = HostSample(taken=0, gpus=(card(A),), readings={A: readings})
        verdict = HealthReport(
            configuration=configuration, state=State(), gpus=sample.gpus, sample=sample, probes=(), skips={}
        )
        return verdict.status(0).health

    assert (health(Readings()), health(Readings(power_watts=50))) == ("unknown", "healthy")
