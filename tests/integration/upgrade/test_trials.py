"""Putting one run together from probe runs that were cut short."""

import pytest

from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import CPU
from gpuwatchd.model.results import ProbeRun
from gpuwatchd.probing.runner import skipped_probe_run
from gpuwatchd.upgrade.taking import _PendingRun
from gpuwatchd.upgrade.timing import TimingSeries, rung_cases
from tests.support.upgrade import result

LAB = Environment(name="lab", kind="python", argv=("python",))


def probe_run(*results, **fields):
    return ProbeRun(gpu=CPU, environment=LAB, started=0, finished=1, results=results, **fields)


def test_a_wrong_result_before_an_interruption_is_not_forgiven_by_the_next_attempt():
    trial = _PendingRun(0, LAB, ["attention"], {})
    wrong = result(outcome="wrong_result")
    trial.note(probe_run(wrong, interruption="a job arrived", unfinished=frozenset(["attention"])))
    trial.note(skipped_probe_run(CPU, LAB, ["attention"], "busy"))
    trial.note(probe_run(result()))
    run = trial.run(CPU, None)
    assert (run.results, run.not_measured) == ((wrong, result()), None)


def test_a_later_probe_run_does_not_hide_why_an_earlier_one_was_refused():
    trial = _PendingRun(0, LAB, ["attention", "site"], {})
    trial.note(skipped_probe_run(CPU, LAB, ["attention"], "busy"))
    trial.note(probe_run(result("site/model")))
    assert trial.run(CPU, None).not_measured == "busy"


@pytest.mark.parametrize(
    ("failure", "left"),
    [
        (result("gemm/throughput-bf16", "wrong_result"), {"throughput-fp32"}),
        (result("gemm/throughput-bf16", "timeout", cause="gpu_hang"), set()),
        (result("gemm/startup", "error"), set()),
    ],
)
def test_what_is_still_timed_after_a_failure(failure, left):
    watch = TimingSeries(LAB, rung_cases({"gemm/throughput-bf16": 1, "gemm/throughput-fp32": 1}, small=True))
    watch.note(probe_run(failure))
    assert {case.name for case in watch.cases} == left
