"""The scripts, started as slurmd starts them. `Hooks.run` fails any that does not exit with 0."""

import os
import re
import signal

import psutil
import pytest

from tests.support.lab import REPOSITORY, eventually
from tests.support.slurm_hooks import Hooks

JOB = {"SLURM_JOB_ID": 7, "SLURM_JOB_GPUS": 1}


def stand_in(lab, body):
    program = lab.folder / "stand in"
    program.write_text(f"#!/bin/bash\n{body}\n")
    program.chmod(0o755)
    return program


def holds(lab):
    return [(hold["name"], hold["gpu"]) for hold in lab.json("resume", "--name=none")["holds"]]


def test_a_job_holds_its_gpu_from_prolog_to_epilog(lab):
    lab.add_nvidia()
    second = lab.add_nvidia()
    hooks = Hooks(lab)
    lab.run("pause", "--gpu=0", "--name=repair")
    (lab.folder / "gres.conf").write_text("AutoDetect=nvml")
    repair = holds(lab)

    assert hooks.run("prolog", **JOB, SLURM_CONF=lab.folder / "slurm.conf") == ""
    assert holds(lab) == [*repair, ("job-7", second.id)]
    assert hooks.run("epilog", **JOB) == ""
    assert holds(lab) == repair
    assert [event["kind"] for event in lab.json("events")["events"]] == ["paused"]


def test_without_a_daemon_a_job_holds_everything_and_a_verifying_epilog_still_releases(lab):
    hooks = Hooks(lab, VERIFY_AFTER="6h")
    hooks.run("prolog", **JOB)
    assert holds(lab) == [("job-7", None)]
    assert "no daemon is running" in hooks.run("epilog", **JOB)
    assert holds(lab) == []


def test_a_job_without_gpus_starts_nothing_unless_jobs_get_whole_nodes(lab):
    hooks = Hooks(lab, GPUWATCHD=stand_in(lab, 'echo "$@"'))
    assert hooks.run("prolog", SLURM_JOB_ID=7) == hooks.run("epilog", SLURM_JOB_ID=7) == ""
    hooks.configure(WHOLE_NODE="yes")
    assert "--whole-node" in hooks.run("prolog", SLURM_JOB_ID=7)


@pytest.mark.parametrize("hook", ["health-check", "prolog", "epilog"])
def test_whatever_is_missing_or_broken_is_only_reported(lab, hook):
    hooks = Hooks(lab, GPUWATCHD="/missing")
    assert "/missing" in hooks.run(hook, **JOB)
    hooks.configure(GPUWATCHD=stand_in(lab, "echo dying; kill -KILL $$"))
    assert "dying" in hooks.run(hook, **JOB)
    (hooks.folder / "run-hook").unlink()
    assert "run-hook" in hooks.run(hook, **JOB)


def test_a_hung_command_is_killed(lab):
    pid = lab.folder / "pid"
    hooks = Hooks(lab, TIMEOUT_SECONDS=2, GPUWATCHD=stand_in(lab, f"trap '' TERM; echo $$ >{pid}; sleep 900"))
    assert "did not finish within 2s" in hooks.run("prolog", **JOB)
    eventually(lambda: not _lives(int(pid.read_text())), "its end")


def test_one_that_cannot_be_killed_is_not_waited_for(lab):
    pid = lab.folder / "pid"
    # Outside the process group it is as far out of reach as in a driver.
    escape = f"setsid --fork bash -c 'echo $$ >{pid}; exec sleep 900'"
    hooks = Hooks(lab, TIMEOUT_SECONDS=1, GPUWATCHD=stand_in(lab, escape))
    try:
        assert "did not finish within 1s" in hooks.run("prolog", **JOB)
    finally:
        os.kill(int(eventually(lambda: pid.exists() and pid.read_text())), signal.SIGKILL)


def test_settings_are_never_run_and_a_bad_one_spoils_no_other(lab):
    hooks, trap = Hooks(lab), lab.folder / "ran"
    program = stand_in(lab, 'printf "<%s>" "$@"')
    lines = [
        f'GPUWATCHD="{program}"\r',
        "exit 1",
        f"TIMEOUT_SECONDS=a[$(touch {trap})]",
        f"X[$(touch {trap})]=1",
        "VERIFY_AFTER=soon",
        "RESUM=no",
        f"CONFIG=$(touch {trap}) x",
    ]
    (hooks.folder / "settings").write_text("\n".join(lines))
    said = hooks.run("epilog", **JOB)
    assert "no valid setting: 2 3 4 5 6\n" in said
    assert f"<slurm><epilog><--quiet><--config=$(touch {trap}) x>\n" in said
    assert not trap.exists()


def test_every_setting_that_the_example_shows_is_valid_and_a_link_finds_them(lab):
    hooks = Hooks(lab)
    example = (REPOSITORY / "deploy/slurm/settings").read_text()
    text = re.sub(r"(?m)^#(?=[A-Z])", "", example) + f"GPUWATCHD={stand_in(lab, 'echo ran')}"
    (hooks.folder / "settings").write_text(text)
    (lab.folder / "50-gpuwatchd").symlink_to(hooks.folder / "prolog")
    assert hooks.run("../50-gpuwatchd", **JOB) == "gpuwatchd: ran\n"


@pytest.mark.parametrize("job", ["", "7; reboot", "*"])
def test_a_job_needs_a_number(lab, job):
    assert "not a job's number" in Hooks(lab).run("prolog", SLURM_JOB_ID=job, SLURM_JOB_GPUS=0)
    assert holds(lab) == []


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
