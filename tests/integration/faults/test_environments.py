"""An environment that is upgraded or deleted in the middle of a round."""

import shutil

import pytest

from tests.support.lab import causes, eventually, finding


def blames(status):
    return {found["blame"] for found in status["findings"] if found["severity"] != "notice"}


@pytest.fixture
def halfway(rig):
    """A daemon whose round has passed one GPU, and whose next worker is starting. Call `go_on` to let it."""
    first, second = rig.add_nvidia(), rig.add_nvidia()
    rig.configure("probes", parallel=1, interval="1s")
    signal = rig.folder / "go on"
    waiting = rig.python.plant("import", "wait_for_file", path=str(signal), gpu=second.uuid)
    daemon = rig.daemon()
    eventually(waiting)
    assert daemon.total("probe_runs_total", gpu=first.id, outcome="pass")
    daemon.go_on = signal.touch
    return daemon


def test_wrong_numbers_from_a_half_installed_torch_are_not_the_next_gpus_and_end_with_its_repair(
    rig, halfway
):
    rig.python.install("2.6.0", outcome="wrong_result")
    halfway.go_on()
    halfway.until(lambda status: "stack" in blames(status))
    rig.python.install("2.6.0")
    halfway.until_health("healthy")
    assert "hardware" not in {event["finding"]["blame"] for event in rig.events("raised")}


def test_a_deleted_environment_is_not_the_next_gpus_fault(rig, halfway):
    shutil.rmtree(rig.python.prefix)
    halfway.go_on()
    status = halfway.until(lambda status: "does not exist" in str(status["findings"]))
    assert (status["health"], "environment_unavailable" in causes(status)) == ("degraded", True)
    rig.python.install("2.7.0")
    assert halfway.until_health("healthy")["environments"][0]["torch"] == "2.7.0"
    assert "hardware" not in {event["finding"]["blame"] for event in rig.events("raised")}
    rig.stop_and_find_nothing_left(halfway)


@pytest.mark.parametrize("version", ["2.7.0", None])
def test_an_image_that_is_replaced_or_deleted_between_two_gpus_is_not_the_second_ones_fault(rig, version):
    _, second = rig.add_nvidia(), rig.add_nvidia()
    rig.configure("probes", parallel=1)
    environment = rig.settings["environment"][0]
    environment["command"] = ["env", environment.pop("python")]
    signal = rig.folder / "go on"
    waiting = rig.python.plant("import", "wait_for_file", path=str(signal), gpu=second.uuid)
    daemon = rig.daemon()
    eventually(waiting)
    if version:
        rig.python.install(version, outcome="wrong_result")
    else:
        shutil.rmtree(rig.python.site)
    signal.touch()
    status = daemon.until(lambda status: any(each["gpu"] == second.id for each in status["findings"]))
    assert (status["health"], "hardware" in blames(status)) == ("degraded", False)


def test_a_failure_during_an_upgrade_leaves_nothing_behind(rig):
    rig.add_nvidia()
    signal = rig.folder / "go on"
    waiting = rig.python.plant("init", "wait_for_file", path=str(signal))
    struck = rig.python.plant("case", "wrong", times=1)
    daemon = rig.daemon()
    eventually(waiting)
    rig.python.install("2.7.0")
    signal.touch()
    assert daemon.until_health("healthy")["environments"][0]["torch"] == "2.7.0"
    assert (struck(), daemon.total("failures_total")) == (1, 0)


def test_installing_something_else_skip_reasons_no_wrong_result(rig):
    rig.add_nvidia()
    signal = rig.folder / "go on"
    waiting = rig.python.plant("init", "wait_for_file", path=str(signal))
    rig.python.plant("case", "wrong", times=1)
    daemon = rig.daemon()
    eventually(waiting)
    for folder in ("requests", "torch/__pycache__"):
        (rig.python.site / folder).mkdir()
    signal.touch()
    assert finding(daemon.until(causes), "wrong_result")["cleared_by"] == ["operator"]
