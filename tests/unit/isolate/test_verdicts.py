"""Whom the trials blame."""

import itertools
import random

import pytest

from gpuwatchd.model.gpu import CPU
from tests.support.scripted_trials import (
    LAB,
    OLD,
    A,
    B,
    C,
    case_named,
    context,
    fused_above,
    gpu,
    isolate,
    when,
)

MEMORY = case_named("memory/patterns-int64")


def by_place(identical_gpu, other_environment, cpu, ending):
    def behave(setup):
        if setup.gpu != A:
            answer = cpu if setup.gpu == CPU else identical_gpu
        else:
            answer = other_environment if setup.environment == OLD else "fail"
        return ending if answer == "fail" else answer

    return behave


@pytest.mark.parametrize("ending", ["abort", "wrong"])
def test_every_combination_of_controls(ending):
    answers = ("pass", "fail", "skip", "oom", "no_start")
    for identical_gpu, other, cpu in itertools.product(answers, repeat=3):
        found = isolate(
            context((A, B), (LAB, OLD), failure=ending), by_place(identical_gpu, other, cpu, ending)
        )
        if identical_gpu == "pass":
            expected = "undetermined" if other == "pass" or cpu == "fail" else "hardware"
        else:
            expected = "stack" if other == "pass" or "fail" in (identical_gpu, cpu) else "undetermined"
        assert (found.reproduced, found.blame) == (True, expected), (identical_gpu, other, cpu)
        assert (found.to_settle is not None) == (expected == "undetermined")
        assert (found.cause == "silent_corruption") == (ending == "wrong" and expected == "hardware")


@pytest.mark.parametrize(
    ("gpus", "failing", "blame"),
    [
        ((A, B, C), {A}, "hardware"),
        ((A, B, C), {A, B}, "undetermined"),
        ((A, B, C), {A, B, C}, "stack"),
        ((A, gpu(2, "MI250X")), {A}, "undetermined"),
        ((A, B, gpu(3, "MI250X")), {A, B}, "stack"),
        ((A, gpu(2, vendor="nvidia")), {A}, "undetermined"),
    ],
    ids=["one of three", "two of three", "all", "another model", "one model", "another vendor"],
)
def test_only_an_identical_gpu_testifies_against_one(gpus, failing, blame):
    assert isolate(context(gpus, failure="wrong"), when(lambda s: s.gpu in failing, "wrong")).blame == blame


def test_a_partition_of_the_same_card_is_no_control():
    first, second = (gpu(1, id=f"{A.id}-p{number}", parent=A.id) for number in range(2))
    found = isolate(context((first, second), failure="wrong"), when(lambda s: s.gpu == first, "wrong"))
    assert (found.blame, second.id in {trial.gpu for trial in found.trials}) == ("undetermined", False)


def test_a_busy_card_that_failed_in_a_round_still_speaks_for_the_accused():
    def behave(setup):
        return {A: "wrong", B: "skip"}.get(setup.gpu, "pass")

    assert isolate(context((A, B, C), failure="wrong"), behave).blame == "hardware"
    assert isolate(context((A, B, C), failure="wrong", also_failing={B.id}), behave).blame == "undetermined"


def test_among_many_cards_one_that_never_failed_is_heard():
    gpus = tuple(map(gpu, range(1, 9)))
    failing = {each.id for each in gpus[:7]}
    found = isolate(context(gpus, also_failing=failing - {A.id}), when(lambda s: s.gpu.id in failing))
    assert found.blame == "undetermined"


def test_alone_an_abort_with_a_backend_and_a_boundary_is_the_stacks():
    assert isolate(context(), fused_above(1024)).verdict == "follows_kernel"
    assert isolate(context(), fused_above(0)).blame == "undetermined"
    assert isolate(context(), when(lambda s: s.case.shape["batch"] > 1024)).blame == "undetermined"


def test_alone_wrong_numbers_with_a_boundary_stay_open():
    behave = when(lambda s: s.case.backend != "math" and s.case.shape["batch"] > 1024, "wrong")
    assert isolate(context(failure="wrong"), behave).blame == "undetermined"


def test_a_fault_under_two_names_is_one_fault():
    names = itertools.cycle(["abort", "fault"])
    found = isolate(context((A, B)), lambda setup: next(names) if setup.gpu != CPU else "pass")
    assert (found.verdict, found.rate.failures) == ("follows_every_gpu", 3)


def test_a_cause_that_names_its_owner_keeps_it():
    start = context((A, B), failure="no_start", named_blame="host")
    found = isolate(start, when(lambda s: s.gpu == A, "no_start"))
    assert (found.verdict, found.blame) == ("follows_gpu", "host")
    assert {trial.factor for trial in found.trials} == {"again", "gpu", "cpu"}


def test_a_group_that_passes_without_one_gpu_does_not_convict_it():
    start = context((A, B, C), case=case_named("multi_gpu/peer_copy-int64"), failure="wrong", peers=(B, C))
    found = isolate(start, when(lambda s: A in (s.gpu, *s.peers), "wrong"))
    assert (found.blame, found.workarounds) == ("undetermined", ())
    assert "pass without this one" in found.summary


@pytest.mark.parametrize("ending", ["pass", "oom", "skip"])
def test_a_failure_that_does_not_come_back(ending):
    found = isolate(context((A, B)), lambda setup: ending)
    assert (found.reproduced, found.blame, found.smallest_failing) == (False, "undetermined", None)
    assert [trial.factor for trial in found.trials] == ["again"] * 6


def test_an_intermittent_fault_has_a_rate_and_nothing_else():
    endings = itertools.cycle(["abort", "pass"])
    found = isolate(context((CPU,)), lambda setup: next(endings))
    assert (found.verdict, found.rate.failures, found.rate.trials) == ("intermittent", 5, 10)
    assert (found.boundaries, found.workarounds, found.smallest_failing["batch"]) == ((), (), 2050)


def test_an_intermittent_fault_of_one_gpu_is_found_by_counting():
    endings = itertools.cycle(["wrong", "wrong", "pass"])
    found = isolate(context((A, B), failure="wrong"), lambda s: next(endings) if s.gpu == A else "pass", 60)
    assert (found.blame, found.cause) == ("hardware", "silent_corruption")
    assert "intermittent" in found.summary


@pytest.mark.parametrize("case", [context().start.case, MEMORY], ids=["attention", "memory"])
def test_a_fault_that_goes_away_proves_nothing_whenever_it_does(case):
    for strikes in range(1, 45):
        left = iter(range(strikes))
        start = context((A, B), (LAB, OLD), case, "wrong")
        found = isolate(start, lambda setup, left=left: "pass" if next(left, None) is None else "wrong")
        assert (found.blame == "hardware", found.workarounds) == (False, ()), strikes
        assert not any(boundary.exact for boundary in found.boundaries), strikes


@pytest.mark.parametrize("gpus", [(A,), (A, B)], ids=["alone", "with a twin"])
def test_luck_seldom_makes_a_claim(gpus):
    """The fault strikes every setup alike, so any workaround, boundary or accused GPU is false."""
    chance = random.Random(1)
    drains = claims = runs = 0
    for rate in (0.3, 0.5, 0.6, 0.7, 0.8, 0.9):
        for _ in range(100):
            behave = when(lambda setup, rate=rate: chance.random() < rate, "wrong")
            found = isolate(context(gpus, failure="wrong"), behave, trials=60)
            runs += 1
            drains += found.blame == "hardware"
            claims += bool(found.workarounds) or any(boundary.exact for boundary in found.boundaries)
    assert drains == 0
    assert claims <= runs / 200


def test_no_budget_is_too_small_for_the_truth():
    for trials in range(1, 45):
        on_all = isolate(context((A, B), (LAB, OLD)), fused_above(1024), trials)
        assert on_all.blame in ("stack", "undetermined")
        assert on_all.smallest_failing["batch"] > 1024
        assert all(each.smallest_failing == 1025 for each in on_all.boundaries if each.exact)
        needs_both = when(lambda s: (s.gpu, s.environment) == (A, LAB))
        assert isolate(context((A, B), (LAB, OLD)), needs_both, trials).blame == "undetermined"
