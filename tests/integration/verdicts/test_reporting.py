"""What the history and `status` say about a fault, and where."""

from tests.support.faults import DOUBLE_BIT_ERROR
from tests.support.lab import causes


def test_an_ad_hoc_pythons_trouble_is_not_in_a_cards_history(rig):
    cards = rig.add_nvidia(), rig.add_nvidia()
    rig.script_workers("visitor").plant("init", "throw", text="Torch not compiled with CUDA enabled")
    words = rig.make_ad_hoc("visitor")
    assert causes(rig.check(*words)) == {"wrong_torch_build"}
    assert rig.json("events", "--gpu", cards[0].id)["events"] == []
    events = rig.json("events", "--cause", "wrong_torch_build")["events"]
    assert {(event["gpu"], event["environment"]) for event in events} == {(None, words[1])}
    assert words[1] in rig.run("events").stdout
    assert rig.check()["exit"] == 0


def test_a_fault_that_two_sources_report_shows_once(rig):
    gpu = rig.add_nvidia()
    assert rig.check()["exit"] == 0
    gpu.set(ecc=[0, 1])
    rig.log_xid(gpu, DOUBLE_BIT_ERROR)
    (found,) = (each for each in rig.check()["findings"] if each["cause"] == "ecc_uncorrectable")
    assert sorted(found["sources"]) == ["kernel", "telemetry"]
    printed = rig.run("check").stdout
    assert (printed.count("CRITICAL"), "reported by" in printed) == (1, True)
