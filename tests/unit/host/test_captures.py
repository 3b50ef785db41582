"""Trees captured on real machines."""

import pytest

from gpuwatchd.config.telemetry import Thresholds
from gpuwatchd.diagnosis.telemetry import Trend, judge_telemetry
from gpuwatchd.model.telemetry import PcieLink
from tests.support.host import CAPTURES

pytestmark = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captured sysfs trees are not here")


@pytest.fixture
def sample_of(watch, tmp_path):
    def sample_of(name):
        (tmp_path / "sys").symlink_to(CAPTURES / name)
        sample = watch(tmp_path).sample()
        assert judge_telemetry(sample, Trend(), Thresholds()).findings == ()
        return sample

    return sample_of


@pytest.mark.parametrize(
    ("name", "identity", "figures"),
    [
        ("radeon-rx6900xt", ("0000:0c:00.0", 0x73BF, 0xC0), (0.03, 17163091968, 36, [56, 59, 54], 16e9)),
        ("radeon-rx9070", ("0000:03:00.0", 0x7550, None), (0.25, None, 49, [48, 52, 72], 16e9)),
        ("radeon-vega56", ("0000:0b:00.0", 0x687F, 0xC3), (0, 8573157376, 8, [38, 38, 39], 8e9)),
    ],
)
def test_a_radeon(sample_of, name, identity, figures):
    sample = sample_of(name)
    (gpu,) = sample.gpus
    readings = sample.readings[gpu.id]
    utilization, memory, watts, temperatures, speed = figures
    assert (gpu.state, gpu.id, gpu.pci_device_id, gpu.pci_revision) == ("ready", *identity)
    assert (readings.utilization_ratio, readings.memory_total_bytes) == (utilization, memory)
    assert (readings.power_watts, [each.celsius for each in readings.temperatures]) == (watts, temperatures)
    assert readings.pcie == PcieLink(
        width=16, max_width=16, transfers_per_second=speed, max_transfers_per_second=speed
    )
    assert readings.ecc_errors == {}


def test_eight_mi210s(sample_of):
    sample = sample_of("instinct-mi210-kfd")
    in_rocm_order = sorted(sample.gpus, key=lambda gpu: gpu.index)
    assert [gpu.id[5:7] for gpu in in_rocm_order] == ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
    assert {(gpu.state, gpu.arch) for gpu in sample.gpus} == {("ready", "gfx90a")}
    assert in_rocm_order[0].selector == f"GPU-{1801979520617338022:016x}"
    assert [link.name[5:7] for link in sample.readings["0000:63:00.0"].links] == ["03", "26", "43"]


def test_eight_partitioned_mi300s(sample_of):
    gpus = sample_of("instinct-mi300-cpx-kfd").gpus
    assert [gpu.state for gpu in gpus if not gpu.parent] == ["partitioned"] * 8
    assert sorted(int(gpu.selector) for gpu in gpus if gpu.parent) == list(range(63))
    assert {gpu.arch for gpu in gpus} == {"gfx942"}
