"""The forced attention backends take turns in the daemon's rounds."""

import pytest
from msgspec.structs import replace

from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import CPU
from gpuwatchd.model.records import Condition, ProbeRecord
from gpuwatchd.model.results import ProbeRun, Result
from gpuwatchd.probing.rotation import Rotation, waiting_times
from gpuwatchd.worker.cases import cases_of
from tests.support.faults import await_passes
from tests.support.lab import eventually

CASES = cases_of("attention", small=False)
FORCED = {case.key for case in CASES if case.backend != "default"}
HOUR = 3600
RECORD = ProbeRecord(
    gpu="cpu",
    environment="lab",
    probe="attention",
    outcome="pass",
    finished=0,
    stack="",
    results=tuple(
        Result(gpu="cpu", environment="lab", probe="attention", case=case.name, outcome="pass")
        for case in CASES
    ),
)


def patterns_run(deferred):
    return {key.split("-")[1] for key in FORCED - deferred}


@pytest.mark.parametrize("interval", [600, 5 * HOUR, 13 * HOUR])
@pytest.mark.parametrize(
    "step", [1, 3, 9], ids=["every round", "busy for two in three", "always the same turn"]
)
def test_every_case_runs_within_a_day(interval, step):
    record, last_run = RECORD, dict.fromkeys(FORCED, 0)
    for number in range(1, 400):
        now = number * interval
        deferred = Rotation(number * step, interval).deferred(CASES, record, [], now)
        assert max(now - at for at in last_run.values()) <= 24 * HOUR
        assert deferred < FORCED
        last_run |= dict.fromkeys(FORCED - deferred, now)
        environment = Environment(name="lab", kind="python", argv=())
        probe_run = ProbeRun(
            gpu=CPU, environment=environment, started=now, finished=now, results=(), deferred=deferred
        )
        record = replace(record, finished=now, waited=waiting_times(record, probe_run))


def test_a_round_has_one_pattern_and_whatever_is_missing_or_has_failed_on_any_gpu():
    rotation = Rotation(0, 600)
    assert patterns_run(rotation.deferred(CASES, RECORD, [], 600)) == {"causal"}
    lacking = replace(
        RECORD, results=tuple(each for each in RECORD.results if each.case != "cudnn-padded-fp16")
    )
    elsewhere = Condition(
        gpu="0000:1a:00.0",
        cause="wrong_result",
        blame="stack",
        severity="warning",
        summary="",
        advice="",
        source="probe",
        since=0,
        last_seen=0,
        cleared_by=(),
        cases=("attention/flash-many_short-bf16",),
    )
    assert patterns_run(rotation.deferred(CASES, lacking, [elsewhere], 600)) == {
        "causal",
        "padded",
        "many_short",
    }
    for record in (None, replace(RECORD, outcome="crash")):
        assert not rotation.deferred(CASES, record, [], 600)


def test_the_daemon_keeps_every_result_and_counts_only_the_work_of_each_round(rig):
    rig.add_nvidia()
    rig.settings["silence"] = []
    rig.configure("probes", interval="200ms")
    daemon = rig.daemon()

    def seeds():
        return {
            each["case"]: each["seed"] for each in daemon.status()["results"] if each["probe"] == "attention"
        }

    await_passes(daemon, 3)
    before = seeds()
    assert before.keys() == {case.name for case in CASES}
    newest = before["default-causal-fp32"]
    assert sum(seed == newest for seed in before.values()) == len(CASES) - len(FORCED) * 8 // 9
    eventually(lambda: all(seed != before[name] for name, seed in seeds().items()), "every case to run again")

    assert rig.run("pause").returncode == 0
    daemon.until(lambda status: status["holds"])
    daemon.after_readings(2)
    rounds = daemon.total("probe_runs_total", probe="attention", outcome="pass")
    verified = daemon.total("probe_verified_flops_total", probe="attention") / 2**62
    in_a_round = len(CASES) - len(FORCED) * 8 // 9
    # The pause may have cut one more round short.
    assert 0 <= verified - (len(CASES) + (rounds - 1) * in_a_round) < in_a_round

    assert rig.run("resume").returncode == 0
    assert len({each["seed"] for each in rig.check()["results"]}) == 1
    assert len(rig.check("--probe", "attention")["results"]) == len(CASES)
