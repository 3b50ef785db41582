"""An environment, or a site's script, on a file server that stops answering."""

import pytest

from tests.support.doubles.file_server import FileServer
from tests.support.faults import await_passes
from tests.support.lab import causes, command_line, eventually, finding

UNAVAILABLE = "environment_unavailable"


def readers(lab):
    return [process for process in lab.processes() if "gpuwatchd-file-reader" in command_line(process)]


@pytest.fixture
def server(rig):
    """Serves the environment "lab"."""
    return FileServer(rig, rig.python.prefix)


def add_local_environment(lab):
    local = lab.script_workers("local")
    venv = lab.folder / "local-venv"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").symlink_to(local.executable.resolve())
    lab.settings["environment"][-1]["python"] = str(venv / "bin/python")
    local.set(torch_file=str(venv))


def test_a_dead_environment_is_a_warning_that_holds_up_no_other_and_ends_by_itself(rig, server):
    rig.add_nvidia()
    add_local_environment(rig)
    rig.configure("probes", interval="1s", startup_timeout="3s")
    daemon = rig.daemon()
    daemon.until_health("healthy")
    server.go_down()
    status = daemon.until(lambda status: UNAVAILABLE in causes(status))
    found = finding(status, UNAVAILABLE)
    assert (status["health"], found["environment"], found["blame"]) == ("degraded", "lab", "stack")
    eventually(lambda: f"in lab: {UNAVAILABLE} (stack)" in daemon.log)
    await_passes(daemon, 2, environment="local")
    # One for each environment, at most.
    assert len(readers(rig)) <= 2
    assert daemon.ask("/healthz") == (200, "ok\n")
    server.come_back()
    daemon.until_health("healthy")
    rig.stop_and_find_nothing_left(daemon)


def test_a_job_and_sigterm_do_not_wait_for_the_files(rig, server):
    card = rig.add_amd()
    rig.run("pause")
    daemon = rig.daemon()
    server.go_down()
    rig.run("resume")
    eventually(lambda: readers(rig))
    card.start_job(rig.root.add_process(4242))
    # Had the wait run to its deadline, there would be a finding.
    assert not causes(daemon.until(lambda status: "process 4242" in str(status["gpus"])))
    rig.stop_and_find_nothing_left(daemon)
    assert "did not stop" not in daemon.log


def test_a_worker_that_its_files_hold_up_is_no_hang_of_the_gpu(rig, server):
    rig.add_nvidia()
    rig.configure("probes", timeout="1s", startup_timeout="3s")
    waiting = rig.python.plant("case", "wait_for_file", path=str(rig.python.prefix / "never"))
    check = rig.start("check", "--json")
    eventually(waiting)
    server.go_down()
    output = check.communicate()[0]
    assert (check.returncode, UNAVAILABLE in output, "gpu_hang" in output) == (1, True, False)
    eventually(lambda: not rig.processes(), "every process to end")


def test_a_dead_script_fails_only_its_own_probe(rig):
    rig.add_nvidia()
    rig.configure("probes", startup_timeout="2s")
    script = rig.folder / "served/train.py"
    rig.settings["probe"] = [{"name": "train", "script": str(script)}]
    FileServer(rig, script.parent).go_down()
    status = rig.check("--probe", "cross_entropy", "--probe", "train")
    outcomes = {(result["probe"], result["outcome"]) for result in status["results"]}
    assert outcomes == {("cross_entropy", "pass"), ("train", "error")}
    assert causes(status) == {UNAVAILABLE}
    assert str(script) in finding(status, UNAVAILABLE)["summary"]
