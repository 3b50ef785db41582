import os
import stat
import subprocess

import pytest

from tests.support.doubles.sysfs import Sysroot
from tests.support.lab import GPUWATCHD

CAPABILITIES = ("mig/config", "mig/monitor", "gpu0/mig/gi1/access", "gpu0/mig/gi1/ci0/access")


@pytest.fixture
def root(tmp_path):
    return Sysroot(tmp_path / "root")


def prestart(root, *tools, script=""):
    """Its result, and the calls that it made of NVIDIA's tools."""
    folder = root.path.with_name("bin")
    folder.mkdir()
    calls = folder / "calls"
    calls.touch()
    for tool in tools:
        (folder / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >>{calls}\n{script}\n')
        (folder / tool).chmod(0o755)
    argv = [GPUWATCHD, "prestart", "--sysroot", root.path]
    done = subprocess.run(argv, env={"PATH": str(folder)}, capture_output=True, text=True)
    return done, calls.read_text().splitlines()


def add_card(root, minor):
    card = root.add_nvidia_card()
    root.write(f"proc/driver/nvidia/gpus/{card.id}/information", f"Device Minor: \t {minor}\n")


def test_nothing_is_done_without_a_card_for_the_nvidia_driver(root):
    root.add_amd_card()
    root.add_nvidia_card(driver="vfio-pci")
    done, calls = prestart(root, "nvidia-modprobe", "nvidia-smi", "modprobe")
    assert (done.returncode, done.stderr, calls) == (0, "", [])


def test_every_card_unified_memory_and_each_mig_instance_gets_its_node(root):
    add_card(root, 0)
    add_card(root, 5)
    for name in CAPABILITIES:
        root.write(f"proc/driver/nvidia/capabilities/{name}", "DeviceFileMinor: 1\n")
    done, calls = prestart(root, "nvidia-modprobe")
    assert (done.returncode, done.stderr) == (0, "")
    assert {call.removeprefix("nvidia-modprobe ") for call in calls} == {
        *("-c 255", "-u -c 0", "-c 0", "-c 5"),
        *(f"-f /proc/driver/nvidia/capabilities/{name}" for name in CAPABILITIES),
    }


def test_a_failing_step_is_named_and_the_rest_still_run(root):
    add_card(root, 3)
    done, calls = prestart(root, "nvidia-modprobe", script='[ "$1" != -u ] || { echo no uvm >&2; exit 1; }')
    assert done.returncode == 1
    assert "`nvidia-modprobe -u -c 0` failed: no uvm" in done.stderr
    assert calls[-1] == "nvidia-modprobe -c 3"


def test_without_nvidia_modprobe_the_unified_memory_nodes_are_made_directly(root, tmp_path):
    try:
        os.mknod(tmp_path / "null", stat.S_IFCHR, os.makedev(1, 3))
    except PermissionError:
        pytest.skip("needs the right to make device nodes")
    add_card(root, 0)
    root.write("proc/devices", "Character devices:\n195 nvidia\n507 nvidia-uvm\n")
    for node in root.path.glob("dev/nvidia-uvm*"):
        node.unlink()
    done, calls = prestart(root, "nvidia-smi", "modprobe")
    assert (done.returncode, calls) == (0, ["nvidia-smi -L", "modprobe nvidia-uvm"])
    nodes = [(root.path / "dev" / name).stat() for name in ("nvidia-uvm", "nvidia-uvm-tools")]
    assert [(node.st_mode, node.st_rdev) for node in nodes] == [
        (stat.S_IFCHR | 0o666, os.makedev(507, minor)) for minor in (0, 1)
    ]
