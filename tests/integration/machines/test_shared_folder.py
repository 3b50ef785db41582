"""Several machines, and one state folder."""

import contextlib

import pytest

from tests.support.faults import DOUBLE_BIT_ERROR, quick_level_lab
from tests.support.lab import causes


@pytest.fixture
def other(rig, tmp_path):
    """Makes another machine with the same home and the same state folder as `rig`."""
    with contextlib.ExitStack() as labs:

        def make(name):
            (tmp_path / name).mkdir()
            lab = labs.enter_context(contextlib.closing(quick_level_lab(tmp_path / name)))
            lab.root.write("proc/sys/kernel/hostname", name)
            lab.reboot()
            lab.variables["XDG_STATE_HOME"] = rig.variables["XDG_STATE_HOME"]
            lab.settings["state_dir"] = rig.settings["state_dir"] and str(rig.state)
            return lab

        yield make


@pytest.mark.parametrize("state_dir", ["", "state"], ids=["the default folder", "a named folder"])
def test_no_machine_misses_anothers_gpus_but_each_misses_its_own(rig, other, state_dir):
    rig.settings["state_dir"] = state_dir
    gpu, login, b = rig.add_nvidia(), other("login"), other("b")
    b.add_amd()
    assert [lab.check()["exit"] for lab in (rig, login, b, rig)] == [0, 0, 0, 0]
    rig.nvml.remove_gpu(gpu)
    gpu.card.unplug()
    rig.reboot()
    assert causes(rig.check("--no-probes")) == {"gpu_lost"}


def test_a_daemon_is_reached_without_its_sysroot_and_left_alone_by_another(rig, other):
    elsewhere = other("elsewhere")
    elsewhere.add_amd()
    gpu = rig.add_nvidia()
    assert elsewhere.check("--no-probes")["exit"] == 0
    daemon = rig.daemon()
    daemon.until_health("healthy")
    assert elsewhere.check("--no-probes")["exit"] == 0
    plain = ("--config", "/dev/null", "--state-dir", rig.state)
    status = rig.json("status", *plain)
    assert ([each["id"] for each in status["gpus"]], status["exit"]) == ([gpu.id], 0)
    assert (rig.json("pause", *plain)["daemon"], rig.nvml.is_held()) == (True, False)
    assert (len(rig.events("paused", *plain)), elsewhere.events("paused")) == (1, [])


def test_a_released_folder_keeps_its_fault_for_its_own_machine(rig, other):
    gpu = rig.add_nvidia()
    assert rig.check("--no-probes")["exit"] == 0
    rig.log_xid(gpu, DOUBLE_BIT_ERROR)
    assert rig.check("--no-probes")["exit"] == 2
    (rig.state / "machine.json").unlink()
    rig.root.write("dev/kmsg", b"")
    assert other("login").check()["exit"] == 0
    assert causes(rig.check("--no-probes")) == {"ecc_uncorrectable"}
