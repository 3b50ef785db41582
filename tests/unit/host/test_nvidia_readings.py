"""What is read from NVML."""

from gpuwatchd.model.telemetry import Link, PcieLink, Readings, Temperature, XidEvent
from tests.support.doubles.nvml import GIB, NvmlStub
from tests.support.host import known_activity, states


def test_every_reading_comes_from_its_own_call_on_its_own_gpu(root, nvml, watch):
    root.add_nvidia_card(), root.add_nvidia_card().set_aer(91, 92, 93)
    nvml.add_gpu()
    gpu = nvml.add_gpu(
        ecc=[8, 3], throttle=0x84, retirement_failed=1, recovery_action=2, pcie_width=8, pcie_generation=3
    )
    gpu.set(nvlinks=[0, 1])
    readings = watch().sample().readings[gpu.id]
    assert {reason for reason, on in readings.throttle_reasons.items() if on} == {"power_cap", "power_brake"}
    errors = {"replay": 311, "recovery": 321, "crc_flit": 331, "crc_data": 341}
    assert readings == Readings(
        utilization_ratio=0.02,
        memory_busy_ratio=0.04,
        memory_used_bytes=6 << 20,
        memory_total_bytes=80 * GIB,
        temperatures=(
            Temperature(sensor="gpu", celsius=42, slowdown_celsius=89, shutdown_celsius=92),
            Temperature(sensor="mem", celsius=53, slowdown_celsius=95),
        ),
        power_watts=64.5,
        power_cap_watts=400,
        energy_joules=7654.322,
        fan_ratio=0.34,
        clocks_hertz={"core": 1276e6, "memory": 1594e6},
        throttle_reasons=readings.throttle_reasons,
        ecc_errors={"correctable": 8, "uncorrectable": 3},
        ecc_lifetime_errors={"correctable": 212, "uncorrectable": 18},
        remapped_rows={"correctable": 10, "uncorrectable": 7},
        retirement_pending=False,
        retirement_failed=True,
        recovery_action="reboot",
        pcie=PcieLink(width=8, max_width=16, transfers_per_second=8e9, max_transfers_per_second=16e9),
        pcie_replays=24,
        aer_errors={"correctable": 91, "nonfatal": 92, "fatal": 93},
        links=(
            Link(kind="nvlink", name="0", up=False),
            Link(kind="nvlink", name="1", up=True, errors=errors),
        ),
    )


def test_what_is_unsupported_is_absent(nvml, watch):
    gpu = nvml.add_gpu()
    gpu.set(**dict.fromkeys(gpu.values.keys() - {"pci", "uuid"}))
    sample = watch().sample()
    assert (states(sample), sample.readings, sample.processes) == (
        {gpu.id: "ready"},
        {gpu.id: Readings()},
        {},
    )


def test_sentinels_and_margins_are_not_readings(nvml, watch):
    margins = [-5 % 2**32, 0, 2]
    gpu = nvml.add_gpu(milliwatts=2**32 - 1, ecc=[2**64 - 1, 0], memory_celsius=0, limits_celsius=margins)
    gpu.start_job(7, 2**64 - 1)
    sample = watch().sample()
    readings = sample.readings[gpu.id]
    assert (readings.power_watts, readings.ecc_errors) == (None, {"uncorrectable": 0})
    assert readings.temperatures == (Temperature(sensor="gpu", celsius=41),)
    assert sample.processes[gpu.id][0].memory_bytes is None


def test_an_old_driver_is_read_through_its_older_symbols(nvml, watch, use, tmp_path):
    gpu = use(NvmlStub(tmp_path / "old", old_driver=True)).add_gpu(retired_pages=[2, 3], retirement_pending=1)
    gpu.start_job(7)
    sample = watch().sample()
    readings = sample.readings[gpu.id]
    assert (readings.temperatures[0].celsius, readings.throttle_reasons["idle"]) == (41, True)
    assert (readings.retired_pages, readings.retirement_pending, readings.remapped_rows) == (5, True, {})
    assert readings.memory_total_bytes == 80 * GIB
    assert [process.pid for process in sample.processes[gpu.id]] == [7]


def test_a_narrow_slot_lowers_what_the_link_could_be(root, nvml, watch):
    slot = root.add_slot()
    slot.write("max_link_width", 8)
    root.add_nvidia_card(under=slot)
    gpu = nvml.add_gpu(pcie_width=8)
    assert watch().sample().readings[gpu.id].pcie.max_width == 8


def test_link_states_are_read_each_time_but_not_their_counters(nvml, watch):
    gpu = nvml.add_gpu()
    monitor = watch()
    monitor.sample()
    gpu.set(nvlinks=[1, 0])
    nvml.set(log=True)
    links = monitor.sample().readings[gpu.id].links
    assert [(link.up, link.errors.get("replay")) for link in links] == [(True, 310), (False, None)]
    assert "gpu0 nvmlDeviceGetNvLinkErrorCounter" not in nvml.take_calls()


def test_each_xid_is_delivered_once(nvml, watch):
    first, second = nvml.add_gpu(), nvml.add_gpu()
    monitor = watch()
    assert monitor.sample().xid_events == ()
    second.raise_xid(79), first.raise_xid(48)
    assert monitor.sample().xid_events == (XidEvent(gpu=second.id, code=79), XidEvent(gpu=first.id, code=48))
    assert monitor.sample().xid_events == ()


def test_a_sleeping_gpu_is_asked_nothing_and_keeps_its_identity(root, nvml, watch):
    cards, gpus = [root.add_nvidia_card(), root.add_nvidia_card()], [nvml.add_gpu(), nvml.add_gpu()]
    monitor = watch()
    monitor.sample()
    cards[0].suspend()
    nvml.set(log=True)
    sample = monitor.sample()
    assert (sample.gpus[0].state, sample.gpus[0].selector) == ("suspended", gpus[0].uuid)
    assert list(sample.readings) == [gpus[1].id]
    assert known_activity(monitor, gpus[0].id).processes == ()
    assert {call.split()[0] for call in nvml.take_calls()} == {"library", "gpu1"}


def test_nvml_is_not_opened_while_every_gpu_sleeps(root, nvml, watch):
    card = root.add_nvidia_card()
    card.suspend()
    nvml.add_gpu()
    nvml.set(log=True)
    monitor = watch()
    (gpu,) = monitor.sample().gpus
    assert (gpu.state, gpu.selector, nvml.take_calls()) == ("suspended", "0", [])
    card.suspend(False)
    assert known_activity(monitor, card.id).utilization_ratio == 0.01
    assert states(monitor.sample()) == {card.id: "ready"}
