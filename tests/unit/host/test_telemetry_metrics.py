"""A sample as Prometheus sees it."""

import re
import shutil
import subprocess

import pytest

from gpuwatchd.export.metrics.families import exposition
from gpuwatchd.export.metrics.telemetry import telemetry_families
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.telemetry import CollectorStatus, Readings
from tests.support.doubles.infiniband import Adapter
from tests.support.lab import REPOSITORY


def scrape(sample):
    return exposition(telemetry_families(sample)).decode()


def series(text):
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("gpuwatchd_"): float(value) for name, _, value in lines}


@pytest.fixture
def everything(root, nvml, smi, watch):
    amd, partitioned = root.add_amd_card(), root.add_amd_card(partitions=2)
    smi.add_gpu(amd.id), smi.add_gpu(partitioned.id)
    root.add_nvidia_card()
    Adapter(root, "mlx5_0")
    gpu = nvml.add_gpu(pcie_width=8, pcie_generation=3, retirement_pending=1)
    gpu.set(repair_pending=[0, 1], fabric=[3, 0, 0x9, 0], persistence_mode=1)
    for pid, user, size in ((10, "ada", 100), (11, "ada", 20), (12, 'b"o', 3)):
        gpu.start_job(root.add_process(pid, user=user), size)
    partitioned.start_job(root.add_process(13, user="cy"), 7, partition=1)
    return scrape(watch().sample())


def test_each_reading_has_its_own_series(everything):
    found = series(everything)
    nvidia, amd = 'gpu="0000:1a:00.0"', 'gpu="0000:63:00.0"'
    expected = {
        f"gpu_utilization_ratio{{{nvidia}}}": 0.01,
        f"gpu_memory_busy_ratio{{{nvidia}}}": 0.03,
        f"gpu_memory_used_bytes{{{nvidia}}}": 5 << 20,
        f"gpu_memory_total_bytes{{{nvidia}}}": 80 << 30,
        f'gpu_temperature_celsius{{{nvidia},sensor="mem"}}': 52,
        f'gpu_temperature_limit_celsius{{{nvidia},limit="slowdown",sensor="gpu"}}': 89,
        f'gpu_temperature_limit_celsius{{{nvidia},limit="shutdown",sensor="gpu"}}': 92,
        f"gpu_power_watts{{{nvidia}}}": 63.5,
        f"gpu_power_cap_watts{{{nvidia}}}": 400,
        f"gpu_energy_joules_total{{{nvidia}}}": 7654.321,
        f"gpu_fan_ratio{{{nvidia}}}": 0.33,
        f"gpu_fan_rpm{{{amd}}}": 1234,
        f'gpu_clock_hertz{{clock="memory",{nvidia}}}': 1593e6,
        f'gpu_throttled{{{nvidia},reason="idle"}}': 1,
        f'gpu_ecc_errors_total{{{nvidia},kind="correctable"}}': 7,
        f'gpu_ecc_lifetime_errors_total{{{nvidia},kind="uncorrectable"}}': 17,
        f'gpu_ras_errors_total{{block="umc",{amd},kind="correctable"}}': 13,
        f'gpu_remapped_rows{{{nvidia},kind="uncorrectable"}}': 6,
        f"gpu_retired_pages{{{amd}}}": 2,
        f"gpu_retirement_pending{{{nvidia}}}": 1,
        f"gpu_retirement_failed{{{nvidia}}}": 0,
        f'gpu_fault_flag{{flag="tpc_repair_pending",{nvidia}}}': 1,
        f'gpu_fault_flag{{flag="channel_repair_pending",{nvidia}}}': 0,
        f"gpu_persistence_mode{{{nvidia}}}": 1,
        f"gpu_nvlink_fabric_ready{{{nvidia}}}": 1,
        f'gpu_nvlink_fabric_problem{{{nvidia},problem="degraded_bandwidth"}}': 1,
        f'gpu_nvlink_fabric_problem{{{nvidia},problem="route_recovery"}}': 0,
        f"gpu_recovery_needed{{{nvidia}}}": 0,
        f"gpu_pcie_lanes{{{nvidia}}}": 8,
        f"gpu_pcie_max_lanes{{{nvidia}}}": 16,
        f"gpu_pcie_transfers_per_second{{{nvidia}}}": 8e9,
        f"gpu_pcie_max_transfers_per_second{{{nvidia}}}": 16e9,
        f"gpu_pcie_replays_total{{{nvidia}}}": 23,
        f'gpu_pcie_errors_total{{{nvidia},kind="correctable"}}': 71,
        f'gpu_link_up{{{nvidia},kind="nvlink",link="1"}}': 1,
        f'gpu_link_errors_total{{{nvidia},kind="nvlink",link="0"}}': 1300,
        f'gpu_peer_hops{{{amd},kind="xgmi",peer="0000:64:00.0"}}': 1,
        f"gpu_processes{{{nvidia}}}": 3,
        'collector_success{collector="nvml"}': 1,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert {name: value for name, value in found.items() if "user=" in name} == {
        f'gpu_user_memory_bytes{{{nvidia},user="ada"}}': 120,
        f'gpu_user_memory_bytes{{{nvidia},user="b\\"o"}}': 3,
        'gpu_user_memory_bytes{gpu="0000:64:00.0-p1",user="cy"}': 7,
    }


def test_the_manual_lists_exactly_what_is_exported(everything):
    manual = (REPOSITORY / "docs/metrics.md").read_text().partition("\n## Sensors")[2]
    listed = re.findall(r"^\| `(gpuwatchd_\w+)` \|", manual, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"^# TYPE (\w+)", everything, re.MULTILINE))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_has_no_complaint(everything):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=everything, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_what_was_not_read_has_no_series():
    never_worked = CollectorStatus(name="nvml", duration_seconds=0.5, error="no")
    sample = HostSample(taken=1, readings={"0000:01:00.0": Readings()}, collectors=(never_worked,))
    assert series(scrape(sample)) == {
        'collector_success{collector="nvml"}': 0,
        'collector_duration_seconds{collector="nvml"}': 0.5,
    }
