"""Each kind of change, and what must never pass for the same."""

import pytest

from gpuwatchd.model.comparison import Gap
from gpuwatchd.model.snapshot import Run, TimedWorker
from gpuwatchd.upgrade.comparison import compare, merge
from tests.support.upgrade import GPU, STEADY, card, found, result, run, slowed, snapshot, timing

OTHER = "0000:02:00.0"
DECLINED = "the flash backend does not take these inputs on this device"
MIB = 1 << 20


def between(before, after):
    return compare(before, after, 0.05)


def of_results(old, new):
    return between(snapshot(run(*old)), snapshot(run(*new)))


def kinds(comparison):
    return [change.kind for change in comparison.changes]


def erring(error, bound=1e-5, **fields):
    return result(
        **{"tensor": "output", **fields}, max_error=error, error_bound=bound, error_ratio=error / bound
    )


@pytest.mark.parametrize(
    ("good", "bad", "worse", "better"),
    [
        (result(), result(outcome="crash"), "broke", "fixed"),
        (result(), result(outcome="wrong_result", repeated=None, known_flaw=True), "broke", "fixed"),
        (
            result(shape={"batch": 8}),
            result(outcome="timeout", shape={"batch": 8, "window": 4}),
            "broke",
            "fixed",
        ),
        (timing(), timing(slowed(1.2)), "slower", "faster"),
        (erring(1e-6), erring(8e-6), "less_accurate", "more_accurate"),
        # TF32 was switched on, which widens the bound along with the error.
        (erring(1e-6), erring(1e-3, bound=1e-2), "less_accurate", "more_accurate"),
        (erring(1e-6), erring(9e-6, tensor="grad_key"), "less_accurate", "more_accurate"),
        (
            result(peak_memory_bytes=200 * MIB),
            result(peak_memory_bytes=300 * MIB),
            "more_memory",
            "less_memory",
        ),
        (result(), result(outcome="skipped", message=DECLINED), "backend_lost", "backend_gained"),
        (result(backend="flash"), result(backend="math"), "backend_lost", "backend_gained"),
    ],
)
def test_a_change_and_its_reverse(good, bad, worse, better):
    forward, back = of_results([good], [bad]), of_results([bad], [good])
    assert (forward.verdict, kinds(forward), back.verdict, kinds(back)) == (
        "regressed",
        [worse],
        "improved",
        [better],
    )
    assert (forward.changes[0].gpu, forward.changes[0].case) == (GPU, good.case)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([erring(1e-8)], [erring(1e-6)]),
        ([erring(1e-6)], [erring(8e-6, seed=2)]),
        ([result(peak_memory_bytes=8 * MIB)], [result(peak_memory_bytes=40 * MIB)]),
        ([result(backend="default")], [result(backend="math")]),
        ([result()], [result(outcome="crash", repeated=False), result()]),
        ([timing()], [timing([*STEADY[:-1], 50])]),
    ],
)
def test_what_is_no_change(old, new):
    comparison = of_results(old, new)
    assert (comparison.verdict, comparison.changes, comparison.unchanged) == ("same", (), 2)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([result(shape={"tokens": 8})], [result(shape={"tokens": 16})], "its shape differs"),
        ([result()], [], "it was not run"),
        ([result()], [result(outcome="skipped", message="silenced: slow")], "silenced: slow"),
        ([result(outcome="skipped")], [result(outcome="crash")], "skipped before, and now hsa_exception"),
        ([timing(side=256)], [timing(side=1024)], "no timings at a common shape"),
        ([timing()], [timing(STEADY[:3])], "too few workers"),
    ],
)
def test_what_cannot_be_compared_is_listed_and_is_not_the_same(old, new, reason):
    comparison = of_results(old, new)
    [gap] = comparison.not_compared
    assert (comparison.verdict, comparison.unchanged, gap.cases) == ("inconclusive", 1, (old[0].key,))
    assert reason in gap.reason


def test_a_broken_case_has_its_cause_and_outweighs_a_fixed_one():
    other = "gemm/exact_plain-fp16"
    comparison = of_results([result(), result(other, "error")], [result(outcome="crash"), result(other)])
    assert (comparison.verdict, comparison.changes[0].cause) == ("regressed", "hsa_exception")
    assert comparison.summary == "1 broke, 1 fixed, 1 unchanged"


def test_what_fails_or_is_skipped_in_both_is_listed_but_not_counted():
    both = [result(outcome="crash"), result("attention/flash-causal-fp32", "skipped", message=DECLINED)]
    comparison = of_results(both, both)
    assert (comparison.verdict, comparison.unchanged) == ("same", 1)
    assert (len(comparison.still_failing), len(comparison.not_compared)) == (1, 1)


def test_the_largest_common_shape_is_compared():
    before = [timing(side=side) for side in (256, 1024, 2048)]
    after = [timing(slowed(2), side=256), timing(slowed(100), side=1024)]
    [speed] = of_results(before, after).speeds
    assert (speed.shape["m"], speed.ratio) == (1024, pytest.approx(0.01))


def test_a_slowdown_comes_with_the_clocks():
    def at(megahertz, seconds, *reasons):
        state = TimedWorker(
            time=0, clocks_hertz={"core": megahertz * 1e6}, celsius=70, throttle_reasons=reasons
        )
        return snapshot(run(timing(seconds), workers=(state,)))

    [change] = between(at(1400, STEADY), at(700, slowed(2), "power_cap")).changes
    assert change.detail.endswith("1400 MHz, 70 C before, 700 MHz, 70 C, throttled by power_cap after")


def test_an_environment_that_no_longer_starts_broke_and_one_that_never_did_proves_nothing():
    dead = snapshot(Run(gpu=GPU, environment="lab", results=(result("cross_entropy/startup", "error"),)))
    assert [(c.kind, c.case) for c in between(snapshot(), dead).changes] == [("broke", "startup")]
    assert between(dead, dead).verdict == "inconclusive"
    assert (kinds(between(dead, snapshot())), between(dead, snapshot()).verdict) == (
        ["fixed"],
        "inconclusive",
    )


def test_a_busy_gpu_is_inconclusive_on_either_side():
    busy = snapshot(run(), Run(gpu=OTHER, environment="lab", not_measured="in use"))
    whole = snapshot(run(), run(gpu=OTHER))
    for pair in ((busy, whole), (whole, busy), (busy, busy)):
        comparison = between(*pair)
        assert (comparison.verdict, comparison.changes) == ("inconclusive", ())
        assert {(gap.gpu, "in use" in gap.reason) for gap in comparison.not_compared} == {(OTHER, True)}


def test_a_gpu_that_is_gone_or_dead_is_missing():
    before = snapshot(run(), run(gpu=OTHER))
    dead = snapshot(run(), gpus=(card(), card(OTHER, state="lost", state_reason="off the bus")))
    only_cpu = snapshot(run(gpu="cpu"), gpus=(card("cpu", vendor="cpu", uuid=None),))
    for after, missing in ((snapshot(), [OTHER]), (dead, [OTHER]), (only_cpu, [GPU, OTHER])):
        comparison = between(before, after)
        assert [(c.kind, c.gpu) for c in comparison.changes] == [("missing", gpu) for gpu in missing]
        assert comparison.verdict == "regressed"


def test_a_moved_card_is_followed():
    before = snapshot(run(timing()), run(timing(slowed(2)), gpu=OTHER))
    swapped = (card(GPU, uuid=card(OTHER).uuid), card(OTHER, uuid=card(GPU).uuid))
    after = snapshot(run(timing(slowed(2))), run(timing(), gpu=OTHER), gpus=swapped)
    assert between(before, after).verdict == "same"


def test_two_hosts_with_differently_named_environments():
    after = snapshot(
        run(timing(slowed(2)), gpu=OTHER, environment="new"),
        host="node2",
        findings=(found("thermal_power", gpu=OTHER),),
    )
    comparison = between(snapshot(run(timing()), findings=(found("thermal_power"),)), after)
    assert [(c.kind, c.gpu, c.environment) for c in comparison.changes] == [("slower", OTHER, "new")]
    assert [(c.key, c.before, c.after) for c in comparison.stack] == [("host", "node1", "node2")]


def test_an_environment_that_is_gone_leaves_doubt_and_a_new_one_does_not():
    two = snapshot(run(), run(environment="other"))
    assert (between(two, snapshot()).verdict, between(snapshot(), two).verdict) == ("inconclusive", "same")


@pytest.mark.parametrize(
    ("before", "after", "verdict", "expected"),
    [
        ([], [found("pcie_error")], "regressed", ["finding_new"]),
        ([found("pcie_error")], [], "improved", ["finding_gone"]),
        ([found("pcie_error", "notice")], [found("pcie_error")], "regressed", ["finding_new"]),
        ([], [found("amdgpu_ids_stale", "notice")], "same", ["finding_new"]),
        ([], [found("selftest", source="selftest")], "same", []),
    ],
)
def test_findings(before, after, verdict, expected):
    comparison = between(snapshot(findings=tuple(before)), snapshot(findings=tuple(after)))
    assert (comparison.verdict, kinds(comparison)) == (verdict, expected)


def test_a_change_on_every_gpu_is_said_once_also_when_merged():
    def with_driver(version, *gpus):
        cards = tuple(card(gpu, stack={"driver": version}) for gpu in gpus)
        return snapshot(*(run(gpu=gpu) for gpu in gpus), gpus=cards)

    whole = between(with_driver("550", GPU, OTHER), with_driver("570", GPU, OTHER))
    assert [(c.key, c.before, c.after, c.gpus) for c in whole.stack] == [
        ("driver", "550", "570", (GPU, OTHER))
    ]
    assert merge([between(with_driver("550", gpu), with_driver("570", gpu)) for gpu in (GPU, OTHER)]) == whole


def test_a_finding_of_a_probe_that_one_side_did_not_run_is_no_change():
    standing = found("hsa_exception", source="probe", subject="encoder", environment="lab")
    with_it = snapshot(findings=(standing,))
    assert [kinds(between(*pair)) for pair in ((snapshot(), with_it), (with_it, snapshot()))] == [[], []]
    ran = {"probes": ("cross_entropy", "encoder")}
    assert kinds(between(snapshot(**ran), snapshot(findings=(standing,), **ran))) == ["finding_new"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (OTHER, snapshot(left_out=(OTHER,))),
        (f"{OTHER}-mig1", snapshot(left_out=(OTHER,))),
        (f"{OTHER}-mig1", snapshot(run(), run(gpu=OTHER))),
    ],
)
def test_a_gpu_that_was_left_out_or_repartitioned_is_not_missing(earlier, later):
    comparison = between(snapshot(run(), run(gpu=earlier)), later)
    assert (comparison.verdict, comparison.changes, comparison.not_compared[0].gpu) == (
        "inconclusive",
        (),
        earlier,
    )


def test_what_was_cut_short_at_the_same_place_in_both_is_not_the_same():
    partial = snapshot(run(not_measured="a job arrived"))
    comparison = between(partial, partial)
    assert (comparison.verdict, "a job arrived" in comparison.not_compared[0].reason) == (
        "inconclusive",
        True,
    )


def test_a_merged_verdict_is_not_good_while_a_gpu_lacks_its_comparison():
    lacking = Gap(gpu=OTHER, environment="lab", reason="the baseline is lost")
    assert merge([between(snapshot(), snapshot())], [lacking]).verdict == "inconclusive"
