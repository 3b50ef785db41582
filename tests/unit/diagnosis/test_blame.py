"""Whom a probe's failure is blamed on, given the rest of its round and earlier conditions."""

import pytest
from msgspec.structs import asdict, replace

from gpuwatchd.diagnosis.blame import RoundContext, RoundControls, sharpen
from gpuwatchd.diagnosis.causes import catalogue, finding
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.records import Condition, ProbeRecord
from gpuwatchd.model.results import MULTI_GPU, STARTUP, ProbeRun, Result

SUSPECT = Gpu(id="0000:1a:00.0", vendor="nvidia", name="A100", arch="sm_80")
IDENTICAL = replace(SUSPECT, id="0000:1b:00.0")
THIRD = replace(SUSPECT, id="0000:1c:00.0")
OTHER_MODEL = Gpu(id="0000:1d:00.0", vendor="nvidia", name="T4", arch="sm_75")
PARTITIONS = [replace(SUSPECT, id=f"{SUSPECT.id}-mig{n}.0", parent=SUSPECT.id) for n in (1, 2)]

FAULT = "illegal_memory_access"
UNDETERMINED, HARDWARE, STACK = ("undetermined", "warning"), ("hardware", "warning"), ("stack", "warning")
DRAINS = ("driver", "critical")


def passing(gpu, environment="lab", *, kind="python", probe="gemm", cases=("plain",), **fields):
    results = tuple(
        Result(gpu=gpu.id, environment=environment, probe=probe, case=case, **{"outcome": "pass", **fields})
        for case in cases
    )
    place = Environment(name=environment, kind=kind, argv=(f"/srv/{environment}/bin/python",))
    return ProbeRun(gpu=gpu, environment=place, started=0, finished=1, results=results)


def failing(gpu, environment="lab", *, cause=FAULT, repeated=True, **fields):
    outcome = "wrong_result" if cause == "wrong_result" else "error"
    return passing(gpu, environment, outcome=outcome, cause=cause, repeated=repeated, **fields)


def earlier(gpu, *, cause=FAULT, environment="lab", subject="gemm", **fields):
    found = finding(cause, gpu=gpu.id, environment=environment, subject=subject, **fields)
    return Condition(**asdict(found), source="probe", since=0, last_seen=0, cleared_by=("probe",))


def judge(probe_run, *context, environments=None, ad_hoc=(), **fields):
    """Sharpen the finding of `probe_run`, in a `context` of other probe runs and earlier conditions."""
    probe_runs = [probe_run, *(each for each in context if isinstance(each, ProbeRun))]
    around = RoundContext(
        round_probe_runs=probe_runs,
        environments=environments or {each.environment.name for each in probe_runs},
        conditions=[each for each in context if isinstance(each, Condition)],
        stored=[each for each in context if isinstance(each, ProbeRecord)],
        ad_hoc=ad_hoc,
    )
    first = probe_run.results[0]
    controls = RoundControls(probe_run, probe_run.results, first.probe, around)
    return sharpen(finding(first.cause, **fields), probe_run, controls)


def verdict(found):
    return found.blame, found.severity


def table(columns, rows):
    return pytest.mark.parametrize(columns, list(rows.values()), ids=list(rows))


@table(
    ("context", "expected"),
    {
        "nothing else ran": ([], UNDETERMINED),
        "an identical GPU passes": ([passing(IDENTICAL)], HARDWARE),
        "another model passes": ([passing(OTHER_MODEL)], UNDETERMINED),
        "another architecture passes": ([passing(replace(IDENTICAL, arch="sm_86"))], UNDETERMINED),
        "an identical GPU passes another case": ([passing(IDENTICAL, cases=["odd"])], UNDETERMINED),
        "an identical GPU skips the case": ([passing(IDENTICAL, outcome="skipped")], UNDETERMINED),
        "an identical GPU passes in another environment": ([passing(IDENTICAL, "other")], UNDETERMINED),
        "another GPU fails alike": ([failing(IDENTICAL)], STACK),
        "another model fails alike": ([failing(OTHER_MODEL)], STACK),
        "another GPU fails another case alike": ([failing(IDENTICAL, cases=["odd"])], STACK),
        "another GPU fails another probe": ([failing(IDENTICAL, probe="attention")], UNDETERMINED),
        "another GPU fails otherwise": ([failing(IDENTICAL, cause="crashed")], UNDETERMINED),
        "another GPU fails only once": ([failing(IDENTICAL, repeated=False)], UNDETERMINED),
        "one passes and one fails": ([passing(IDENTICAL), failing(THIRD)], UNDETERMINED),
        "another environment passes": ([passing(SUSPECT, "other")], STACK),
        "another environment fails too": ([failing(SUSPECT, "other")], UNDETERMINED),
        "both controls pass": ([passing(IDENTICAL), passing(SUSPECT, "other")], UNDETERMINED),
        "another GPU failed before": ([earlier(THIRD)], STACK),
        "another GPU failed before, elsewhere": ([earlier(THIRD, environment="other")], UNDETERMINED),
        "another GPU failed before, otherwise": ([earlier(THIRD, cause="crashed")], UNDETERMINED),
        "another GPU failed another probe before": ([earlier(THIRD, subject="layers")], UNDETERMINED),
        "one passes and one failed before": ([passing(IDENTICAL), earlier(THIRD)], UNDETERMINED),
        "it was the stack before": ([passing(IDENTICAL), earlier(SUSPECT, blame="stack")], UNDETERMINED),
    },
)
def test_a_repeated_failure_is_blamed_on_what_it_follows(context, expected):
    found = judge(failing(SUSPECT), *context)
    assert (found.cause, verdict(found)) == (FAULT, expected)


CORRUPT = ("silent_corruption", "hardware", "critical")
UNEXPLAINED = ("wrong_result", *UNDETERMINED)


@table(
    ("fields", "context", "expected"),
    {
        "once": ({}, [passing(IDENTICAL)], UNEXPLAINED),
        "once, and another environment passes": ({}, [passing(SUSPECT, "other")], UNEXPLAINED),
        "once on each of two GPUs": (
            {},
            [failing(IDENTICAL, cause="wrong_result", repeated=False)],
            ("wrong_result", *STACK),
        ),
        "repeated": ({"repeated": True}, [passing(IDENTICAL)], CORRUPT),
        "repeated, with no control": ({"repeated": True}, [], UNEXPLAINED),
        "in two cases": ({"cases": ["plain", "odd"]}, [passing(IDENTICAL, cases=["plain", "odd"])], CORRUPT),
        "in two cases, with a control for one": (
            {"cases": ["plain", "odd"]},
            [passing(IDENTICAL)],
            UNEXPLAINED,
        ),
        "in a second round": ({}, [passing(IDENTICAL), earlier(SUSPECT, cause="wrong_result")], CORRUPT),
        "after the stack was blamed": (
            {},
            [passing(IDENTICAL), earlier(SUSPECT, cause="wrong_result", blame="stack")],
            UNEXPLAINED,
        ),
    },
)
def test_a_wrong_result_drains_only_when_it_recurs_on_one_gpu(fields, context, expected):
    found = judge(failing(SUSPECT, cause="wrong_result", **{"repeated": False, **fields}), *context)
    assert (found.cause, *verdict(found)) == expected


@table(
    ("probe_run", "other"),
    {
        "a partition passes": (failing(PARTITIONS[0]), passing(PARTITIONS[1])),
        "a partition fails": (failing(PARTITIONS[0]), failing(PARTITIONS[1])),
        "a partition failed before": (failing(PARTITIONS[0]), earlier(PARTITIONS[1])),
        "a peer passes": (failing(SUSPECT, probe=MULTI_GPU), passing(IDENTICAL, probe=MULTI_GPU)),
        "a peer fails": (failing(SUSPECT, probe=MULTI_GPU), failing(IDENTICAL, probe=MULTI_GPU)),
        "a peer failed before": (failing(SUSPECT, probe=MULTI_GPU), earlier(IDENTICAL, subject=MULTI_GPU)),
    },
)
def test_gpus_that_share_a_card_or_a_run_are_no_controls(probe_run, other):
    found = judge(probe_run, other)
    assert (verdict(found), found.evidence) == (UNDETERMINED, ())


@pytest.mark.parametrize(("outcome", "expected"), [("pass", HARDWARE), ("skipped", UNDETERMINED)])
def test_any_passing_case_is_a_control_for_a_failed_start(outcome, expected):
    assert verdict(judge(failing(SUSPECT, cases=[STARTUP]), passing(IDENTICAL, outcome=outcome))) == expected


def test_a_notice_is_never_blamed_on_the_hardware():
    assert verdict(judge(failing(SUSPECT), passing(IDENTICAL), severity="notice")) == (
        "undetermined",
        "notice",
    )


@table(
    ("gpu", "context", "wedged", "expected"),
    {
        "alone": (SUSPECT, [], False, ("driver", "warning")),
        "on the CPU": (CPU, [], False, UNDETERMINED),
        "an identical GPU passes": (SUSPECT, [passing(IDENTICAL)], False, HARDWARE),
        "another environment passes": (SUSPECT, [passing(SUSPECT, "other")], False, STACK),
        "its worker outlived SIGKILL": (SUSPECT, [passing(SUSPECT, "other")], True, DRAINS),
    },
)
def test_a_hang_drains_only_if_its_worker_cannot_be_killed(gpu, context, wedged, expected):
    probe_run = replace(failing(gpu, cause="gpu_hang"), wedged=wedged)
    found = judge(probe_run, *context, severity="critical")
    assert (verdict(found), found.advice) == (expected, catalogue()["gpu_hang"].advice)


INIT = "driver_init_failed"
NO_START = failing(SUSPECT, cause=INIT)
BOTH = ("lab", "other")


@table(
    ("probe_run", "context", "environments", "expected"),
    {
        "the only environment": (NO_START, [], None, STACK),
        "another environment fails alike": (NO_START, [failing(SUSPECT, "other", cause=INIT)], BOTH, DRAINS),
        "another environment fails otherwise": (NO_START, [failing(SUSPECT, "other")], BOTH, STACK),
        "the same interpreter under two names": (
            NO_START,
            [replace(NO_START, environment=replace(NO_START.environment, name="other"))],
            BOTH,
            STACK,
        ),
        "another environment passes": (NO_START, [passing(SUSPECT, "other")], BOTH, STACK),
        "another environment did not run": (NO_START, [], BOTH, STACK),
        "a lone container": (failing(SUSPECT, cause=INIT, kind="command"), [], None, STACK),
        "a partial round after a drain": (NO_START, [earlier(SUSPECT, cause=INIT)], BOTH, DRAINS),
        "a partial round after a warning": (
            NO_START,
            [earlier(SUSPECT, cause=INIT, blame="stack")],
            BOTH,
            STACK,
        ),
        "a pass after a drain": (
            NO_START,
            [earlier(SUSPECT, cause=INIT), passing(SUSPECT, "other")],
            BOTH,
            STACK,
        ),
        "no driver, though the host has one": (failing(SUSPECT, cause="driver_not_loaded"), [], None, STACK),
        "no driver, and no GPU": (failing(CPU, cause="driver_not_loaded"), [], None, STACK),
    },
)
def test_a_driver_error_drains_only_if_a_second_environment_has_it(
    probe_run, context, environments, expected
):
    found = judge(probe_run, *context, environments=environments)
    assert verdict(found) == expected
    assert found.summary.startswith("This environment cannot use the driver") == (expected == STACK)


def test_an_environment_from_the_command_line_confirms_nothing():
    assert verdict(judge(NO_START, failing(SUSPECT, "other", cause=INIT), ad_hoc=["other"])) == STACK


ECC = "ecc_uncorrectable"


@table(
    ("context", "expected"),
    {
        "nothing else ran": ([], STACK),
        "another environment passes": ([passing(SUSPECT, "other")], STACK),
        "an identical GPU passes": ([passing(IDENTICAL)], HARDWARE),
        "another environment fails alike": ([failing(SUSPECT, "other", cause=ECC)], ("hardware", "critical")),
    },
)
def test_a_memory_error_in_one_environments_text_drains_nothing(context, expected):
    assert verdict(judge(failing(SUSPECT, cause=ECC), *context)) == expected


@pytest.mark.parametrize("stored", [True, False], ids=["it passed there", "it was never probed there"])
def test_a_run_that_leaves_an_environment_out_cannot_condemn_a_card(stored):
    results = passing(SUSPECT, "other").results
    record = ProbeRecord(
        gpu=SUSPECT.id,
        environment="other",
        probe="gemm",
        outcome="pass",
        finished=0,
        stack="",
        results=results,
    )
    wrong = failing(SUSPECT, cause="wrong_result")
    found = judge(wrong, passing(IDENTICAL), *[record] * stored, environments=BOTH)
    assert (found.cause, *verdict(found)) == UNEXPLAINED
    assert ("this GPU passes them in: other" in found.evidence) == stored


@pytest.mark.parametrize("cause", ["library_mismatch", "disk_full", "driver_too_old"])
@pytest.mark.parametrize(
    "control", [passing(IDENTICAL), passing(SUSPECT, "other")], ids=["gpu", "environment"]
)
def test_a_cause_that_names_its_culprit_keeps_it(cause, control):
    assert verdict(judge(failing(SUSPECT, cause=cause), control)) == verdict(catalogue()[cause])


def test_the_advice_follows_the_blame():
    assert judge(failing(SUSPECT), advice="look closer").advice == "look closer"
    assert judge(failing(SUSPECT), passing(IDENTICAL)).advice.startswith("Suspect this card")
    corrupt = judge(failing(SUSPECT, cause="wrong_result"), passing(IDENTICAL))
    assert corrupt.advice == catalogue()["silent_corruption"].advice


def test_the_evidence_names_every_control_once():
    context = [passing(IDENTICAL), failing(OTHER_MODEL), earlier(OTHER_MODEL), earlier(THIRD)]
    assert judge(failing(SUSPECT), *context, passing(SUSPECT, "other"), evidence=["it aborted"]).evidence == (
        "it aborted",
        f"identical GPUs pass the same cases: {IDENTICAL.id}",
        f"other GPUs fail alike in this environment: {THIRD.id}, {OTHER_MODEL.id}",
        "this GPU passes them in: other",
    )
