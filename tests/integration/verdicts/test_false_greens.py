"""Sequences of events after which a GPU must not be `healthy`, and what then makes it so."""

import pytest

from tests.support.faults import DOUBLE_BIT_ERROR
from tests.support.lab import causes, finding, healths

MI300X = {"name": "AMD Instinct MI300X", "device_id": 0x74A1, "gfx_version": 90402}


@pytest.mark.parametrize("is_seen", [True, False], ids=["seen without its driver", "between two readings"])
def test_passes_do_not_outlive_the_driver(rig, is_seen):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    gpu.start_job(4242)
    assert rig.check()["exit"] == 0
    gpu.card.bind(None)
    if is_seen:
        rig.nvml.remove_gpu(gpu)
        assert rig.check()["exit"] == 2
        rig.nvml.gpus.append(gpu)
        rig.nvml.save()
    gpu.card.bind("nvidia")
    assert healths(rig.check()) == {gpu.id: "unknown"}
    gpu.stop_job(4242)
    assert rig.check()["exit"] == 0


def condemn(rig, gpu):
    rig.python.plant("cross_entropy", "wrong", gpu=gpu.uuid)
    assert causes(rig.check(), "critical") == {"silent_corruption"}
    rig.python.heal()


@pytest.mark.parametrize("slot", [None, "0000:70:00.0"], ids=["its own slot", "another slot"])
def test_a_corrupting_card_that_is_excluded_taken_out_and_put_back_is_still_failed(rig, slot):
    _, card = rig.add_amd(), rig.add_amd(unique_id=0xBAD)
    condemn(rig, card)
    rig.settings["exclude"] = [card.id]
    assert rig.check()["exit"] == 0
    card.unplug()
    for _ in range(2):
        rig.reboot()
        assert rig.check()["exit"] == 0

    back = rig.add_amd(address=slot or card.id, unique_id=0xBAD)
    rig.settings["exclude"] = []
    rig.reboot()
    status = rig.check()
    assert (status["exit"], finding(status, "silent_corruption")["gpu"]) == (2, back.id)
    assert rig.json("clear", "--gpu", back.id)["exit"] == 0
    assert rig.check()["exit"] == 0
    assert {event["cause"] for event in rig.events("cleared")} == {"silent_corruption"}


def test_a_fault_outlives_repartitioning_though_each_partition_has_its_own_id(rig):
    _, card = rig.add_amd(**MI300X), rig.add_amd(**MI300X)
    condemn(rig, card)
    for partitions in (2, 1):
        card.repartition(partitions, first_id=0x6180_0000 * partitions)
        status = rig.check("--no-probes")
        assert (healths(status)[card.id], causes(status, "critical")) == ("failed", {"silent_corruption"})
    assert rig.events("cleared") == []


def fail_memory_and_reboot(rig, gpu):
    gpu.set(ecc=[0, 1])
    rig.log_xid(gpu, DOUBLE_BIT_ERROR)
    assert rig.check("--no-probes")["exit"] == 2
    gpu.set(ecc=[0, 0])
    rig.reboot()


@pytest.fixture
def gpu(lab, scripted):
    lab.configure("isolate", automatic=False)
    gpu = lab.add_nvidia()
    assert lab.check()["exit"] == 0
    return gpu


def test_a_card_needs_the_full_level_after_a_fault_and_an_operator_after_a_second(lab, gpu):
    fail_memory_and_reboot(lab, gpu)
    assert lab.check()["exit"] == 2
    status = lab.check("--level", "full")
    assert status["exit"] == 0
    assert [fault["cause"] for fault in status["gpus"][0]["recent_faults"]] == ["ecc_uncorrectable"]
    assert "1 ecc_uncorrectable" in lab.run("check", "--no-probes").stdout

    fail_memory_and_reboot(lab, gpu)
    status = lab.check("--level", "full")
    assert (status["exit"], finding(status, "ecc_uncorrectable")["cleared_by"]) == (2, ["operator"])
    lab.run("clear", "--gpu", gpu.id)
    status = lab.check()
    assert (status["exit"], len(status["gpus"][0]["recent_faults"])) == (0, 2)


def test_the_repeat_limit_is_the_sites_to_choose(lab, gpu):
    lab.configure("policy", repeat_limit=3)
    exits = []
    for _ in range(3):
        fail_memory_and_reboot(lab, gpu)
        exits.append(lab.check("--level", "full")["exit"])
    assert exits == [0, 0, 2]


@pytest.mark.parametrize(
    ("probe", "error", "returns"),
    [
        ("memory", "CUDA error: uncorrectable ECC error encountered", False),
        ("train_step", "'DynamicCache' object has no attribute 'seen_tokens'", True),
    ],
)
def test_a_library_that_was_broken_before_keeps_no_card_out_but_a_memory_error_does(
    lab, gpu, probe, error, returns
):
    lab.python.plant(probe, "throw", text=error)
    assert lab.check("--level", "full")["exit"] == 1
    fail_memory_and_reboot(lab, gpu)
    assert lab.check("--level", "full")["exit"] == (1 if returns else 2)


def test_every_partition_must_pass_the_full_level(lab, scripted):
    card = lab.add_nvidia()
    first, second = card.add_mig_instance(), card.add_mig_instance()
    assert lab.check()["exit"] == 0
    fail_memory_and_reboot(lab, card)
    assert lab.check("--level", "full", "--gpu", first.id)["exit"] == 2
    lab.check("--level", "full", "--gpu", second.id)
    assert lab.check("--no-probes")["exit"] == 0


def test_the_daemon_runs_the_full_level_that_a_card_needs(lab, gpu):
    assert lab.check("--level", "full")["exit"] == 0
    fail_memory_and_reboot(lab, gpu)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert {event["reason"] for event in lab.events("cleared")} == {"the full level passed"}
    assert "1 ecc_uncorrectable" in daemon.get("/")
