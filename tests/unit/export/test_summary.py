"""The summary form of a status, and what the terminal makes of it."""

import msgspec
import pytest

from gpuwatchd.cli.status_report import present_status
from gpuwatchd.export.summary import summarize
from gpuwatchd.model.status import Status


def status_with(count, outcome, **finding):
    """Two GPUs that have `count` cases wherever cases are listed."""
    places = [{"gpu": gpu, "environment": "lab"} for gpu in ("a", "b")]
    cases = [{"probe": "gemm", "case": f"case{number}"} for number in range(count)]
    result = {"outcome": outcome, "message": "m" * 2000, "output": ["line"] * 30, "deterministic": False}
    found = {
        "cause": "wrong_result",
        "blame": "stack",
        "severity": "warning",
        "summary": "s",
        "advice": "act",
    }
    found |= {
        "source": "probe",
        "since": 0,
        "last_seen": 0,
        "cleared_by": [],
        "evidence": ["seen"],
        **finding,
    }
    speed = {"shape": {}, "pace": "slower", "ratio": 0.5, "low": 0.4, "high": 0.6, "workers_before": 8}
    speed |= {"workers_after": 8, "flops_per_second_before": 2, "flops_per_second_after": 1}
    faults = [
        {"cause": cause, "summary": "s", "since": 400} for cause in ("gpu_lost", "gpu_hang", "gpu_lost")
    ]
    status = {
        "version": "1",
        "host": "h",
        "time": 1000,
        "health": "healthy",
        "basis": "probes",
        **dict.fromkeys(("notes", "unmanaged", "environments", "holds", "silences"), ()),
        "gpus": [{"id": "a", "vendor": "amd", "name": "n", "health": "healthy", "recent_faults": faults}],
        "findings": [{**place, **found, "cases": [case["case"] for case in cases]} for place in places],
        "results": [{**place, **case, **result} for place in places for case in cases],
        "comparisons": [
            {
                **place,
                "verdict": "regressed",
                "summary": "s",
                "compared": 0,
                "speeds": [{**place, **case, **speed} for case in cases],
            }
            for place in places
        ],
        "baselines": [
            {
                **place,
                "taken": 0,
                "measured": 0,
                "rates": [{**case, "shape": "1", "flops_per_second": 1} for case in cases],
            }
            for place in places
        ],
    }
    return msgspec.convert(status, Status)


@pytest.mark.parametrize("outcome", ["pass", "wrong_result"])
def test_its_size_does_not_depend_on_the_number_of_cases(outcome):
    few, many = (msgspec.json.encode(summarize(status_with(count, outcome))) for count in (100, 900))
    assert few != many
    assert len(few) == len(many) < 8000


def test_it_counts_the_cases_and_gives_a_groups_evidence_once():
    summary = summarize(status_with(7, "wrong_result"))
    [probe], run = summary.runs[0].probes, summary.runs[0]
    assert (probe.outcome, probe.passes, probe.failures, run.unverified) == ("wrong_result", 0, 7, 7)
    assert [each.key for each in run.failed_cases] == ["gemm/case0", "gemm/case1", "gemm/case2"]
    assert [(each.gpu, each.evidence) for each in summary.findings] == [("a", ("seen",)), ("b", ())]


def test_the_status_keeps_its_fields_in_order():
    released = ["holds", "silences", "results", "comparisons", "baselines"]
    assert [name for name in Status.__struct_fields__ if name in released] == released


@pytest.mark.parametrize(("sources", "told"), [(["probe", "stack"], True), (["probe"], False)])
def test_the_terminal_shows_a_healthy_cards_faults_and_several_sources(capsys, sources, told):
    present_status(status_with(1, "pass", sources=sources), as_json=False)
    printed = " ".join(capsys.readouterr().out.split())
    assert "FAULTS IN 30 DAYS LATEST a 2 gpu_lost, 1 gpu_hang 10m ago" in printed
    assert ("reported by probe, stack" in printed, "reported by" in printed) == (told, told)
