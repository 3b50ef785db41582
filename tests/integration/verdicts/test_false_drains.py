"""Ordinary sequences of events that must not fail a sound GPU, each beside the real fault that must."""

import pytest

from tests.support.doubles import nvml
from tests.support.faults import await_passes
from tests.support.lab import causes, finding, healths

FELL_OFF_THE_BUS = 79
NO_DEVICE_COUNT = "CUDA initialization: Unexpected error from cudaGetDeviceCount()."
CUDA_803 = f"{NO_DEVICE_COUNT} Error 803: system has unsupported display driver / cuda driver combination"
CUDA_304 = f"{NO_DEVICE_COUNT} Error 304: OS call failed or operation not supported on this OS"
NO_MODULE = "No module named 'typing_extensions'"


def log_failed_start(rig, gpu):
    rig.log_kernel(f"NVRM: GPU {gpu.id}: RmInitAdapter failed! (0x26:0xffff:1474)")


def test_a_reset_during_a_pause_is_history_and_one_after_it_is_a_fault(rig):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    rig.run("pause")
    rig.log_xid(gpu, FELL_OFF_THE_BUS)
    rig.run("resume")
    assert rig.check()["exit"] == 0
    (logged,) = rig.events("failure")
    assert (logged["cause"], logged["reason"]) == ("gpu_lost", "logged during maintenance")

    # Nothing reads the log between the end of the pause and this line.
    rig.run("pause")
    rig.run("resume")
    rig.log_xid(gpu, FELL_OFF_THE_BUS)
    assert causes(rig.check(), "critical") == {"gpu_lost"}


def test_a_fault_from_before_a_pause_is_not_excused_by_it(rig):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    rig.log_xid(gpu, FELL_OFF_THE_BUS)
    rig.run("pause")
    rig.run("resume")
    assert rig.check()["exit"] == 2


def test_one_gpus_pause_excuses_only_that_gpu(rig):
    paused, other = rig.add_nvidia(), rig.add_nvidia()
    daemon = rig.daemon()
    daemon.until_health("healthy")
    rig.run("pause", "--gpu", paused.id)
    log_failed_start(rig, paused)
    log_failed_start(rig, other)
    status = daemon.until_health("failed")
    assert {found["gpu"] for found in status["findings"] if found["severity"] == "critical"} == {other.id}
    rig.run("resume", "--gpu", paused.id)
    await_passes(daemon, gpu=paused.id)
    daemon.until(lambda status: healths(status)[paused.id] == "healthy")
    assert rig.events("raised", "--gpu", paused.id) == []


def test_a_reading_after_a_pause_confirms_what_was_logged_in_it(rig):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    rig.run("pause")
    rig.log_xid(gpu, FELL_OFF_THE_BUS)
    gpu.set(error=nvml.GPU_IS_LOST)
    rig.run("resume")
    status = rig.check()
    assert (status["exit"], sorted(finding(status, "gpu_lost")["sources"])) == (2, ["inventory", "kernel"])


@pytest.mark.parametrize("was_broken", [True, False])
def test_a_probe_confirms_a_line_from_a_pause_only_with_a_new_error(rig, was_broken):
    gpu = rig.add_nvidia()
    if was_broken:
        rig.python.plant("init", "throw", text=CUDA_304)
    assert rig.check()["exit"] == was_broken
    rig.run("pause", "--gpu", gpu.id)
    log_failed_start(rig, gpu)
    rig.run("resume")
    rig.python.plant("init", "throw", text=CUDA_304)
    assert rig.check()["exit"] == (1 if was_broken else 2)


@pytest.mark.parametrize("error", [CUDA_803, CUDA_304], ids=["803", "304"])
def test_an_error_that_only_an_environment_reports_needs_a_second_one_with_the_same_error(rig, error):
    rig.add_nvidia()
    rig.python.plant("init", "throw", text=error)
    status = rig.check()
    assert (status["exit"], {found["blame"] for found in status["findings"] if found["gpu"]}) == (
        1,
        {"stack"},
    )

    second = rig.script_workers("two")
    second.plant("import", "throw", text=NO_MODULE)
    assert rig.check()["exit"] == 1

    second.heal()
    second.plant("init", "throw", text=error)
    assert rig.check()["exit"] == 2


@pytest.mark.parametrize("has_history", [True, False])
def test_a_narrowed_check_is_no_worse_than_a_whole_one(rig, has_history):
    _, gpu = rig.add_nvidia(), rig.add_nvidia()
    second = rig.script_workers("two")
    if has_history:
        assert rig.check()["exit"] == 0
    second.plant("cross_entropy", "wrong", gpu=gpu.uuid)
    for words in (["--environment", "two"], ["--environment", "two"], []):
        status = rig.check(*words)
        assert (status["exit"], causes(status)) == (1, {"wrong_result"})


def test_an_ad_hoc_python_cannot_condemn_a_card_that_passes_in_the_configured_one(rig):
    _, gpu = rig.add_nvidia(), rig.add_nvidia()
    assert rig.check()["exit"] == 0
    visitor = rig.script_workers("visitor")
    visitor.plant("cross_entropy", "wrong", gpu=gpu.uuid)
    words = rig.make_ad_hoc("visitor")
    for _ in range(2):
        status = rig.check(*words)
        assert (status["exit"], causes(status)) == (1, {"wrong_result"})
    assert rig.check()["exit"] == 0


def test_an_ad_hoc_python_defers_to_an_environment_that_no_configuration_names(rig):
    _, gpu = rig.add_nvidia(), rig.add_nvidia()
    rig.script_workers("visitor").plant("memory", "wrong", gpu=gpu.uuid)
    usual, visitor = rig.make_ad_hoc("lab"), rig.make_ad_hoc("visitor")
    assert rig.check(*usual)["exit"] == 0
    assert [rig.check(*visitor, "--probe", "memory")["exit"] for _ in range(2)] == [1, 1]


def test_two_stalls_a_day_and_a_reboot_apart_are_not_one_hang(rig):
    gpu = rig.add_nvidia()
    rig.configure("telemetry", timeout="1s")
    rig.set_clock(0)
    assert rig.check()["exit"] == 0
    gpu.set(hang=True)
    for days in range(3):
        status = rig.check("--no-probes")
        assert (status["exit"], causes(status)) == (1, {"gpu_hang"})
        rig.set_clock((days + 1) * 86400)
        rig.reboot()


def test_one_unknown_error_from_nvml_fails_nothing(rig):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    gpu.set(error=nvml.UNKNOWN)
    status = rig.check("--no-probes")
    assert (causes(status, "critical"), status["gpus"][0]["state"]) == (set(), "unreadable")
    assert status["exit"] in (1, 3)
    gpu.set(error=None)
    assert rig.check()["exit"] == 0


@pytest.mark.slow
def test_an_unknown_error_that_lasts_is_a_lost_gpu(rig):
    gpu = rig.add_nvidia()
    daemon = rig.daemon()
    daemon.until_health("healthy")
    gpu.set(error=nvml.UNKNOWN)
    assert causes(daemon.until_health("failed"), "critical") == {"gpu_lost"}


@pytest.mark.parametrize(("deadline", "exit_status"), [("20ms", 3), ("1s", 1)])
def test_too_short_a_deadline_leaves_nothing_behind(rig, deadline, exit_status):
    rig.add_nvidia()
    rig.python.plant("case", "hang")
    assert rig.check("--timeout", deadline)["exit"] == exit_status
    assert rig.json("events", "--cause", "gpu_hang")["events"] == []
    rig.python.heal()
    status = rig.check()
    assert status["exit"] == 0
    assert not any("suspended" in (result["message"] or "") for result in status["results"])
