"""Real older releases, from `make peers`."""

import pytest

from tests.support.lab import REPOSITORY, failures, finding

pytestmark = pytest.mark.slow


def check_in(lab, peer):
    python = REPOSITORY / ".peers" / peer / "bin/python"
    if not python.exists():
        pytest.skip(f"{peer} is not installed; run `make peers`")
    lab.settings["environment"][0] |= {"python": str(python), "env": {}}
    return lab.check()


def test_python_3_8_with_torch_1_10_runs_what_it_has(lab):
    status = check_in(lab, "torch-1.10")
    assert (status["exit"], status["environments"][0]["python"][:4]) == (0, "3.8.")
    assert {r["probe"] for r in status["results"] if r["outcome"] == "pass"} == {
        "gemm",
        "cross_entropy",
        "layers",
    }
    assert {r["message"] for r in status["results"] if r["probe"] == "attention"} == {
        "torch 1.10.2 has no scaled_dot_product_attention (added in 2.0)"
    }


def test_nan_from_torch_2_4_is_a_notice_on_the_stack(lab):
    status = check_in(lab, "torch-2.4")
    found = finding(status, "wrong_result")
    assert (status["health"], found["blame"], found["severity"]) == ("healthy", "stack", "notice")
    assert {(r["case"].split("-")[1], r["outcome"]) for r in failures(status).values()} == {
        ("empty_rows", "wrong_result")
    }


def test_torch_2_6_has_that_fixed(lab):
    status = check_in(lab, "torch-2.6")
    assert (status["exit"], failures(status)) == (0, {})
