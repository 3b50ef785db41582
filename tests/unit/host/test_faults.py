"""Drivers that hang, crash, lose a GPU or are replaced."""

import subprocess
import threading

import psutil
import pytest

from gpuwatchd.model.activity import Activity
from gpuwatchd.process.child import Child
from gpuwatchd.process.survivors import Survivor
from tests.support.doubles import nvml as codes
from tests.support.host import HANG_TIMEOUT, collector, eventually, gpu_of, known_activity, samplers, states


def until_states(monitor, *expected):
    return eventually(monitor.sample, lambda sample: tuple(states(sample).values()) == expected)


@pytest.mark.parametrize("on_bus", [True, False])
@pytest.mark.parametrize(
    ("fault", "state"),
    [
        ({"hang": True}, "hung"),
        ({"hang": True, "fault_in": "nvmlDeviceGetPowerUsage"}, "hung"),
        ({"error": codes.GPU_IS_LOST}, "lost"),
        ({"error": codes.GPU_IS_LOST, "fault_in": "nvmlDeviceGetPowerUsage"}, "lost"),
        ({"error": codes.UNKNOWN}, "lost"),
    ],
)
def test_one_failing_nvidia_gpu_does_not_stop_the_other(root, nvml, watch, fault, state, on_bus):
    bad, good = nvml.add_gpu(), nvml.add_gpu()
    if on_bus:
        root.add_nvidia_card(), root.add_nvidia_card()
    monitor = watch(timeout=HANG_TIMEOUT)
    before = until_states(monitor, "ready", "ready")
    bad.set(**fault)
    good.set(celsius=70)
    sample = monitor.sample()
    assert states(sample) == {bad.id: state, good.id: "ready"}
    assert gpu_of(sample, bad.id).uuid == bad.uuid
    assert list(sample.readings) == [good.id]
    assert sample.readings[good.id].temperatures[0].celsius == 70
    assert (collector(sample, "nvml").success, collector(sample, "nvml").last_success) == (
        False,
        before.taken,
    )
    assert monitor.activity(bad.id) == Activity()
    assert known_activity(monitor, good.id).processes == ()
    bad.set(hang=False, error=0)
    until_states(monitor, "ready", "ready")


def test_a_gpu_lost_before_the_first_sample_is_found_through_the_bus(root, nvml, watch):
    root.add_nvidia_card(), root.add_nvidia_card()
    good, lost = nvml.add_gpu(), nvml.add_gpu(error=codes.GPU_IS_LOST)
    assert states(watch().sample()) == {good.id: "ready", lost.id: "lost"}


def test_a_lost_gpu_that_cannot_be_placed_is_reported_without_blaming_another(root, nvml, watch):
    root.add_nvidia_card(), root.add_nvidia_card()
    nvml.add_gpu(error=codes.GPU_IS_LOST)
    sample = watch().sample()
    assert list(states(sample).values()) == ["unreadable", "unreadable"]
    assert sample.lost_without_address == ("NVML GPU 0: NVML error 15: GPU is lost",)


def test_a_container_that_loses_its_gpus_has_no_hardware_fault(root, nvml, watch):
    root.add_nvidia_card()
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    gpu.set(error=codes.UNKNOWN)
    assert states(monitor.sample()) == {gpu.id: "unreadable"}
    nvml.set(error=codes.UNKNOWN)
    assert states(monitor.sample()) == {gpu.id: "unreadable"}


def test_a_gpu_that_needs_a_reset_says_so(root, nvml, watch):
    root.add_nvidia_card()
    gpu = nvml.add_gpu(error=codes.RESET_REQUIRED)
    assert watch().sample().readings[gpu.id].recovery_action == "reset"


def test_a_slow_gpu_gives_fewer_readings_and_is_not_called_hung(nvml, watch):
    gpu = nvml.add_gpu(delay_ms=100)
    sample = watch(timeout=3).sample()
    assert states(sample) == {gpu.id: "ready"}
    assert sample.readings[gpu.id].ecc_errors
    assert sample.readings[gpu.id].links is None


def test_no_second_call_is_stacked_on_a_hung_one(root, nvml, watch):
    root.add_nvidia_card()
    nvml.add_gpu(hang=True)
    nvml.set(log=True)
    monitor = watch(timeout=2)
    for _ in range(3):
        monitor.sample()
    assert sum(call.startswith("gpu0") for call in nvml.take_calls()) == 1


def test_a_call_that_never_returns_is_ended_with_its_sampler(root, nvml, watch):
    root.add_nvidia_card()
    gpu = nvml.add_gpu(hang=codes.FOR_EVER)
    monitor = watch(timeout=HANG_TIMEOUT)
    until_states(monitor, "hung")
    gpu.set(hang=False)
    until_states(monitor, "ready")
    assert len(samplers()) == 1


def test_one_hung_amd_card_does_not_stop_the_other(root, watch):
    bad, good = root.add_amd_card(), root.add_amd_card()
    bad.block("gpu_busy_percent")
    monitor = watch(timeout=HANG_TIMEOUT)
    assert list(until_states(monitor, "hung", "ready").readings) == [good.id]
    assert known_activity(monitor, good.id).utilization_ratio == 0.02
    bad.unblock("gpu_busy_percent", 5)
    assert until_states(monitor, "ready", "ready").readings[bad.id].utilization_ratio == 0.05


def test_an_amd_card_that_answers_with_all_ones_is_lost_and_one_unplugged_is_gone(root, watch):
    card = root.add_amd_card()
    monitor = watch()
    card.write("current_link_width", 63)
    assert states(monitor.sample()) == {card.id: "lost"}
    card.unplug()
    assert monitor.sample().gpus == ()


def test_the_bus_lists_the_gpus_while_the_sampler_keeps_crashing(root, nvml, watch):
    root.add_nvidia_card()
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    gpu.set(crash=True)
    sample = monitor.sample()
    assert [(each.state, each.uuid) for each in sample.gpus] == [("unreadable", gpu.uuid)]
    assert "Aborted" in collector(sample, "sampler").error
    assert sample.readings == {}
    gpu.set(crash=False)
    assert states(monitor.sample()) == {gpu.id: "ready"}


def test_a_killed_sampler_is_replaced_without_a_gap(root, watch):
    card = root.add_amd_card()
    monitor = watch()
    monitor.sample()
    samplers()[0].kill()
    eventually(lambda: not samplers())
    assert states(monitor.sample()) == {card.id: "ready"}


def test_a_frozen_sampler_is_replaced(root, watch):
    card = root.add_amd_card()
    monitor = watch(timeout=0.2)
    until_states(monitor, "ready")
    (frozen,) = samplers()
    frozen.suspend()
    assert monitor.activity(card.id) == Activity()
    assert states(monitor.sample()) == {card.id: "unreadable"}
    until_states(monitor, "ready")
    assert not frozen.is_running()


def test_no_sampler_is_stacked_on_one_that_will_not_die(root, watch, monkeypatch):
    root.add_amd_card()
    monitor = watch()
    monitor.sample()
    # A test cannot make a process unkillable, so another stands for what is left of the sampler.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stuck, monkeypatch.context() as patch:
        survivor = Survivor(stuck.pid, psutil.Process(stuck.pid).create_time())
        stop = Child.stop
        patch.setattr(Child, "stop", lambda child: [*stop(child), survivor])
        assert monitor.close() == [survivor]
        assert f"PID {stuck.pid}" in collector(monitor.sample(), "sampler").error
        assert samplers() == []
    until_states(monitor, "ready")


def test_the_sampler_outlives_the_thread_that_first_needed_it(root, watch):
    root.add_amd_card()
    monitor = watch()
    thread = threading.Thread(target=monitor.sample)
    thread.start(), thread.join()
    first = samplers()
    monitor.sample()
    assert samplers() == first != []


def test_closing_lets_go_of_the_driver_until_the_next_call(nvml, watch):
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    assert nvml.is_held()
    assert (monitor.close(), nvml.is_held(), samplers()) == ([], False, [])
    assert known_activity(monitor, gpu.id).processes == ()


def test_a_sample_cut_short_by_closing_starts_no_new_sampler(nvml, watch):
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    gpu.set(hang=True)
    nvml.set(log=True)
    thread = threading.Thread(target=monitor.sample)
    thread.start()
    eventually(nvml.take_calls)
    assert monitor.close() == []
    thread.join()
    assert (samplers(), nvml.is_held()) == ([], False)


def test_a_driver_upgrade_is_followed_without_a_restart(root, nvml, watch):
    card = root.add_nvidia_card()
    nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    # The loaded library would go on working, while every new job meets the new one.
    nvml.set(error=codes.VERSION_MISMATCH, fault_in="nvmlInitWithFlags")
    nvml.install()
    assert states(monitor.sample()) == {card.id: "driver_mismatch"}
    assert not nvml.is_held()
    card.bind(None)
    nvml.set(error=codes.DRIVER_NOT_LOADED)
    assert states(monitor.sample()) == {card.id: "no_driver"}
    card.bind("nvidia")
    nvml.set(error=0, driver="570.86.10")
    assert [(gpu.state, gpu.driver) for gpu in monitor.sample().gpus] == [("ready", "570.86.10")]


def test_a_replaced_library_is_loaded(nvml, watch):
    gpu = nvml.add_gpu()
    monitor = watch()
    assert monitor.sample().readings[gpu.id].remapped_rows
    nvml.install(old_driver=True)
    assert not monitor.sample().readings[gpu.id].remapped_rows


@pytest.mark.parametrize(
    ("error", "state"), [(codes.VERSION_MISMATCH, "driver_mismatch"), (codes.DRIVER_NOT_LOADED, "no_driver")]
)
def test_a_failing_nvml_is_not_held_open(nvml, watch, error, state):
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    nvml.set(error=error)
    assert (states(monitor.sample()), nvml.is_held()) == ({gpu.id: state}, False)
