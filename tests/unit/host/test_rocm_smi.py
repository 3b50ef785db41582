"""Our AMD readings beside those of AMD's own rocm-smi, which sees the same tree mounted over /sys."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.host import CAPTURES
from tests.support.lab import REPOSITORY

ROCM_SMI = REPOSITORY / ".peers/rocm-smi/bin/rocm-smi"
OPTIONS = (
    "--json --showbus --showuniqueid --showvbios --showuse --showmeminfo vram --showtemp "
    "--showpower --showmaxpower --showfan --showreplaycount --showproductname --showpids"
)
MOUNT = 'mount --bind "$0" /sys && mount -t tmpfs none /dev/shm && exec "$@"'


@pytest.fixture
def rocm_smi(root):
    if not ROCM_SMI.exists():
        pytest.skip("needs: micromamba create -p .peers/rocm-smi -c conda-forge rocm-smi=7.0.2")
    isolated = ["unshare", "-rm", "sh", "-c", MOUNT, root.path / "sys"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, which unshare cannot make here")

    def run(options):
        command = [*isolated, sys.executable, ROCM_SMI, *options.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

    return run


def in_its_words(readings):
    sensors = {"edge": "edge", "junction": "junction", "mem": "memory"}
    figures = {
        f"Temperature (Sensor {sensors[each.sensor]}) (C)": each.celsius for each in readings.temperatures
    }
    figures |= {
        "GPU use (%)": round(readings.utilization_ratio * 100),
        "Average Graphics Package Power (W)": readings.power_watts,
        "Max Graphics Package Power (W)": readings.power_cap_watts,
        "VRAM Total Memory (B)": readings.memory_total_bytes,
        "VRAM Total Used Memory (B)": readings.memory_used_bytes,
        "PCIe Replay Count": readings.pcie_replays,
    }
    # It shows nothing of a fan that is stopped.
    if readings.fan_ratio:
        figures |= {"Fan RPM": readings.fan_rpm, "Fan speed (level)": round(readings.fan_ratio * 255)}
    return figures


def assert_agreement(theirs, readings):
    ours = in_its_words(readings)
    numbers = {key: float(theirs[key]) if theirs.get(key, "N/A") != "N/A" else None for key in ours}
    assert ours == numbers


def test_sensors_identity_and_processes(root, rocm_smi, watch):
    cards = [root.add_amd_card(), root.add_amd_card()]
    cards[1].start_job(root.add_process(4242), 123_456_789)
    sample = watch().sample()
    report = json.loads(rocm_smi(f"{OPTIONS} --showmemuse --showclocks --showenergycounter"))
    for number, gpu in enumerate(sample.gpus):
        theirs, readings = report[f"card{number}"], sample.readings[gpu.id]
        assert_agreement(theirs, readings)
        assert (gpu.id, gpu.vbios, gpu.arch) == (
            theirs["PCI Bus"],
            theirs["VBIOS version"],
            theirs["GFX Version"],
        )
        assert int(gpu.uuid.removeprefix("GPU-"), 16) == int(theirs["Unique ID"], 16)
        assert readings.memory_busy_ratio == int(theirs["GPU Memory Read/Write Activity (%)"]) / 100
        assert f"({readings.clocks_hertz['core'] / 1e6:.0f}Mhz)" == theirs["sclk clock speed:"]
        assert f"({readings.clocks_hertz['memory'] / 1e6:.0f}Mhz)" == theirs["mclk clock speed:"]
        # It rounds the counter's unit from 15.259 to 15.3 µJ.
        assert readings.energy_joules == pytest.approx(
            float(theirs["Accumulated Energy (uJ)"]) / 1e6, rel=0.003
        )
    (process,) = sample.processes[cards[1].id]
    assert process.memory_bytes == int(report["system"][f"PID{process.pid}"].split(", ")[2])


def test_error_counts_and_bad_pages(root, rocm_smi, watch):
    card = root.add_amd_card()
    card.write_all({"ras/umc_err_count": "ue: 3\nce: 9\nde: 1", "ras/gfx_err_count": "ue: 20\nce: 40"})
    readings = watch().sample().readings[card.id]
    report = rocm_smi("--showrasinfo --showretiredpages")
    blocks = re.findall(r"(\w+) +ENABLED +(\d+) +(\d+)", report)
    assert {name.lower(): (int(ce), int(ue)) for name, ce, ue in blocks} == {
        name: (counts["correctable"], counts["uncorrectable"]) for name, counts in readings.ras_errors.items()
    }
    assert readings.retired_pages == report.count(" reserved") == 2


@pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captured sysfs trees are not here")
@pytest.mark.parametrize("name", ["radeon-rx6900xt", "radeon-rx9070", "radeon-vega56"])
def test_a_captured_card(root, rocm_smi, watch, name):
    # The captures lack the links and KFD nodes that rocm-smi needs, so a synthetic card takes their sensors.
    (captured,) = (CAPTURES / name).glob("class/drm/card*/device")
    card = root.add_amd_card()
    for pattern in ("*_percent", "mem_info_*", "pcie_replay_count", "gpu_metrics", "hwmon/*/*[0-9]*"):
        files = list(filter(Path.is_file, captured.glob(pattern)))
        for path in list(card.path.glob(pattern)) if files else ():
            path.unlink()
        for path in files:
            card.write(f"{card.hwmon}/{path.name}" if "hwmon" in pattern else path.name, path.read_bytes())
    assert_agreement(json.loads(rocm_smi(OPTIONS))["card0"], watch().sample().readings[card.id])
