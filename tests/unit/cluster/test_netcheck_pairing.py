"""Whom `netcheck` names, on simulated nodes."""

import itertools
from random import Random

import pytest

from gpuwatchd.cluster.netcheck.records import Side
from tests.support.netcheck_simulation import FAULTS, faulty_sides, named, simulate


def deserved(faults):
    return {rank: FAULTS[kind] for rank, kind in faults.items()}


@pytest.mark.parametrize("size", [1000, 1001])
@pytest.mark.parametrize("bad", [0, 1, 10, 50, 100])
@pytest.mark.parametrize("seed", range(3))
def test_up_to_a_tenth_of_a_thousand_nodes_are_found_in_a_few_rounds(size, bad, seed):
    random = Random(seed)
    faults = {rank: random.choice(list(FAULTS)) for rank in random.sample(range(size), bad)}
    report = simulate(size, faults, random)
    assert named(report) == deserved(faults)
    assert report.rounds <= (4 if bad else 2 + size % 2)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_whole_rack_of_neighbours_is_found(kind):
    faults = dict.fromkeys(range(101, 201), kind)
    assert named(simulate(1000, faults, Random(0))) == deserved(faults)


@pytest.mark.parametrize("size", range(3, 10))
def test_one_bad_node_is_named_wherever_it_is(size):
    for rank, kind in itertools.product(range(size), FAULTS):
        assert named(simulate(size, {rank: kind}, Random(rank))) == deserved({rank: kind}), (rank, kind)


@pytest.mark.parametrize("size", [4, 5, 6])
def test_two_bad_nodes_are_named_and_no_sound_one_is_blamed(size):
    for ranks in itertools.combinations(range(size), 2):
        for kinds in itertools.product(FAULTS, repeat=2):
            faults = dict(zip(ranks, kinds, strict=True))
            verdicts = named(simulate(size, faults, Random(0)))
            # With half of the working nodes slow, the median pair is slow too.
            if size > 4 or "half speed" not in kinds:
                assert verdicts == deserved(faults), faults
            assert verdicts.keys() <= faults.keys(), faults


def test_however_many_are_bad_none_that_fails_passes_and_no_sound_one_fails():
    random = Random(0)
    for _ in range(2000):
        size = random.randint(2, 12)
        faults = {
            rank: random.choice(list(FAULTS)) for rank in random.sample(range(size), random.randint(0, size))
        }
        verdicts = named(simulate(size, faults, random))
        assert {rank for rank, kind in faults.items() if FAULTS[kind] == "failed"} <= verdicts.keys()
        assert {verdicts[rank] for rank in verdicts.keys() - faults.keys()} <= {"undetermined"}


@pytest.mark.parametrize("kind", ["corrupts", "hangs", "crashes"])
def test_two_nodes_cannot_settle_it(kind):
    report = simulate(2, {1: kind}, Random(0))
    assert named(report) == {0: "undetermined", 1: "undetermined"}
    assert "Two nodes cannot settle" in report.notes[0]


def test_when_no_pair_passes_no_node_is_blamed():
    report = simulate(8, dict.fromkeys(range(8), "hangs"), Random(0))
    assert set(named(report).values()) == {"undetermined"}
    assert "No pair passed" in report.notes[0]


def only_between(spoilt, side):
    def sides(ranks, faults, random):
        return dict.fromkeys(ranks, side if ranks == spoilt else Side(outcome="passed", bytes_per_second=1e9))

    return sides


def test_a_wrong_sum_that_does_not_come_again_is_not_forgotten():
    report = simulate(6, {}, Random(0), only_between((2, 3), Side(outcome="wrong_sum")))
    assert named(report) == {2: "undetermined", 3: "undetermined"}
    assert "both pass with others" in report.nodes[2].reason


def test_a_pair_that_is_slow_once_is_only_listed():
    report = simulate(6, {}, Random(0), only_between((2, 3), Side(outcome="passed", bytes_per_second=1e8)))
    assert named(report) == {}
    assert [pair.ranks for pair in report.pairs if pair.outcome == "slow"] == [(2, 3)]


def test_bus_bandwidth_counts_what_each_process_sends():
    report = simulate(2, {}, Random(0), only_between(None, None))
    # Four processes in a ring each send 2 * 3/4 of the tensor.
    assert report.median_bus_bytes_per_second == 1.5e9


@pytest.mark.parametrize("kind", ["absent", "dies"])
def test_when_rank_0_hears_no_one_it_blames_no_one(kind):
    report = simulate(5, dict.fromkeys(range(1, 5), kind), Random(0))
    assert set(named(report).values()) == {"undetermined"}
    assert "may be the one that is cut off" in report.notes[0]


@pytest.mark.parametrize("other_fault", ["half speed", "cannot start"])
def test_a_wrong_sum_is_not_excused_by_a_partner_with_another_fault(other_fault):
    def sides(ranks, faults, random):
        return (
            dict.fromkeys(ranks, Side(outcome="wrong_sum"))
            if ranks == (0, 1)
            else faulty_sides(ranks, faults, random)
        )

    report = simulate(8, {0: other_fault}, Random(0), sides)
    assert named(report) == {0: FAULTS[other_fault], 1: "undetermined"}
    assert "wrong sums with n0" in report.nodes[1].reason


@pytest.mark.parametrize(
    ("across", "verdicts", "words"),
    [
        (Side(outcome="hung"), {"undetermined"}, "lies between them"),
        (Side(outcome="passed", bytes_per_second=1e8), set(), "between switches"),
    ],
)
def test_a_bad_link_between_the_two_halves_of_a_job_shows(across, verdicts, words):
    def sides(ranks, faults, random):
        return dict.fromkeys(
            ranks, across if ranks[0] < 8 <= ranks[1] else Side(outcome="passed", bytes_per_second=1e9)
        )

    report = simulate(16, {}, Random(0), sides)
    assert set(named(report).values()) == verdicts
    assert words in " ".join((report.nodes[0].reason, *report.notes))


def test_when_no_node_can_start_none_is_blamed():
    report = simulate(4, dict.fromkeys(range(4), "cannot start"), Random(0))
    assert set(named(report).values()) == {"undetermined"}
    assert "environment" in report.notes[0]
