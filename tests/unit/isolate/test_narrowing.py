"""Boundaries, workarounds, and which trials are run."""

import itertools

import pytest

from gpuwatchd.isolate.context import parameters_of
from gpuwatchd.model.gpu import CPU
from gpuwatchd.worker.cases import FULL_PROBES, cases_of, site_case
from tests.support.scripted_trials import (
    LAB,
    OLD,
    A,
    B,
    case_named,
    context,
    fused_above,
    gather,
    isolate,
    when,
)

ENCODER = case_named("encoder/default-long_padded-bf16")


def summaries(found):
    return [workaround.summary for workaround in found.workarounds]


@pytest.mark.parametrize("last_good", [*range(1, 2050, 97), 2, 1023, 1024, 2047, 2048, 2049])
def test_the_boundary_is_exact_wherever_it_lies(last_good):
    found = isolate(context(), fused_above(last_good), trials=60)
    boundary = found.boundaries[0]
    assert (boundary.largest_passing, boundary.smallest_failing, boundary.exact) == (
        last_good,
        last_good + 1,
        True,
    )
    assert (found.smallest_failing["batch"], found.smallest_failing["tokens"]) == (last_good + 1, 1)
    assert summaries(found) == ["use math attention", f"keep batch at {last_good} (seen with tokens 8)"]


def test_a_model_on_a_large_machine_fits_the_default_budget():
    gpus = (
        A,
        B,
        *(type(A)(id=f"0000:{n}0:00.0", vendor="amd", name="MI210", arch="gfx90a") for n in range(6)),
    )
    start = context(gpus, (LAB, OLD), case_named("encoder/default-many_short-fp32"))
    found = isolate(start, fused_above(1024))
    assert (found.blame, found.operator) == ("stack", "aten.bmm(fp32[8, 4])")
    assert len(found.trials) <= 60
    assert 'attn_implementation="eager"' in found.workarounds[0].lines[0]


def test_length_is_bisected_at_the_smallest_batch():
    found = isolate(context(case=ENCODER), when(lambda s: s.case.shape["tokens"] > 128))
    assert (found.smallest_failing["batch"], found.smallest_failing["tokens"]) == (1, 129)
    assert summaries(found) == ["keep tokens at 128 (seen with batch 1)"]


def test_a_model_is_never_tried_with_a_single_token():
    found = isolate(context(case=ENCODER), when(lambda _: True))
    assert min(trial.parameters["tokens"] for trial in found.trials) == found.smallest_failing["tokens"] == 2


@pytest.mark.parametrize("below", ["skip", "oom"])
def test_a_size_that_gave_no_evidence_is_no_boundary(below):
    found = isolate(context((CPU,)), lambda s: "abort" if s.case.shape["batch"] > 100 else below)
    boundary = found.boundaries[0]
    assert (boundary.smallest_failing, boundary.largest_passing, boundary.exact) == (101, None, False)
    assert found.workarounds == ()


def test_a_size_that_only_sometimes_passes_is_no_boundary():
    blurred = itertools.cycle(["pass", "abort"])

    def behave(setup):
        return (
            "abort"
            if setup.case.shape["batch"] > 1000
            else next(blurred)
            if setup.case.shape["batch"] == 1000
            else "pass"
        )

    found = isolate(context((CPU,)), behave)
    assert (found.smallest_failing["batch"], found.boundaries[0].exact, found.rate.trials >= 10) == (
        1000,
        False,
        True,
    )
    assert found.boundaries[0].largest_passing == 999


@pytest.mark.parametrize(
    ("avoids", "summary", "line"),
    [
        (lambda s: s.case.backend == "math", "use math attention", "enable_flash_sdp(False)"),
        (lambda s: s.case.backend == "cudnn", "use cudnn attention", "enable_cudnn_sdp(True)"),
        (lambda s: s.case.options.get("blas") == "cublas", "use BLAS backend cublas", 'library("cublas")'),
        (lambda s: s.case.dtype == "fp32", "use fp32", "model.to(torch.float32)"),
        (
            lambda s: s.case.options.get("mask") is False,
            "use no attention mask",
            "model(input_ids=input_ids)",
        ),
        (lambda s: s.case.options.get("compile") is False, "use no compilation", "TORCHDYNAMO_DISABLE"),
        (lambda s: s.gpu == B, f"use GPU {B.id}", "export ROCR_VISIBLE_DEVICES=2"),
        (lambda s: s.environment == OLD, "use environment old", "VERSION=11.0.0 /srv/old/bin/python"),
    ],
)
def test_each_change_that_passes_is_a_line_to_paste(avoids, summary, line):
    found = isolate(context((A, B), (LAB, OLD), ENCODER), when(lambda s: not avoids(s)))
    assert summaries(found) == [summary]
    text = "\n".join(found.workarounds[0].lines)
    assert line in text
    assert "hf_private" not in text
    if found.workarounds[0].language == "python":
        compile(text, "workaround", "exec")


def test_a_declined_backend_is_no_workaround():
    found = isolate(context((CPU,)), lambda s: "skip" if s.case.backend != "default" else "abort")
    assert found.workarounds == ()


def test_each_trial_changes_one_thing():
    start = context((A, B), (LAB, OLD), ENCODER)
    evidence = gather(start, when(lambda s: s.case.shape["batch"] > 3))
    original = {"gpu": A, "environment": LAB, **parameters_of(ENCODER)}
    for step in (each.step for each in evidence.observations):
        tried = {
            "gpu": step.setup.gpu,
            "environment": step.setup.environment,
            **parameters_of(step.setup.case),
        }
        changed = {name for name, value in tried.items() if original.get(name) != value} - {"case"}
        assert (
            changed <= {"batch", "tokens"}
            if step.factor == "size"
            else len(changed) == (step.factor != "again")
        )
    order = list(dict.fromkeys(each.step.factor for each in evidence.observations))
    assert order == [
        "again",
        "gpu",
        "environment",
        "cpu",
        "backend",
        "blas",
        "dtype",
        "mask",
        "compile",
        "trace",
        "size",
    ]


def test_every_case_of_every_probe_can_be_isolated():
    cases = [case for probe in FULL_PROBES for case in cases_of(probe, small=False)]
    for case in [*cases, site_case("own", script="/srv/own.py"), site_case("own", model="org/name")]:
        found = isolate(context((A, B), (LAB, OLD), case), when(lambda s: True), trials=60)
        assert (found.blame, found.smallest_failing["batch"]) == ("stack", 1), case.key
        factors = {trial.factor for trial in found.trials}
        assert {"again", "gpu", "environment"} <= factors
        assert ("cpu" in factors) == ("script" not in case.options)
