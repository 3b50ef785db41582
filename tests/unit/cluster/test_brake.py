"""The brake's limit, and that nodes which decide at the same moment keep it."""

import collections
import threading
import time
import types
from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from gpuwatchd.cluster import brake as module
from gpuwatchd.cluster.brake import GpuNode, brake, most_drained, reconsider, take_out
from gpuwatchd.config.settings import PolicySettings
from tests.support.statuses import A, found

POLICY = PolicySettings()


@pytest.mark.parametrize(
    ("nodes", "share", "most"),
    [(1, 0.25, 2), (11, 0.25, 2), (12, 0.25, 3), (100, 0.29, 29), (100, 0.0, 2), (100, 1.0, 100)],
)
def test_the_limit_is_the_share_and_at_least_two(nodes, share, most):
    assert most_drained(nodes, PolicySettings(max_drained=share)) == most


def test_it_holds_in_each_of_the_nodes_partitions_and_in_no_other():
    small = [GpuNode(f"s{n}", frozenset({"all", "small"}), 5 if n < 2 else None) for n in range(4)]
    large = [GpuNode(f"l{n}", frozenset({"all"}), None) for n in range(40)]
    assert "2 of the 4 GPU nodes of partition small" in brake(small + large, "s3", POLICY)
    assert brake(small + large, "l0", POLICY) is None
    assert brake(small + large, "s0", POLICY) is None


class Cluster:
    """A scheduler that answers one request at a time, in the order that `choose` picks."""

    def __init__(self, size, choose):
        self.out, self.most_out = {}, 0
        self._names, self._choose = [f"n{n:02}" for n in range(size)], choose
        self._clock, self._waiting, self._turn, self._running = 0, set(), None, size
        self._changed = threading.Condition()

    def fail_everywhere(self):
        refusals = {}

        def run(name):
            node = types.SimpleNamespace(
                node=name,
                nodes=lambda: self._in_turn(name, self._list),
                take_out=lambda: self._in_turn(name, lambda: self.out.update({name: self._clock // 10})),
                put_back=lambda: self._in_turn(name, lambda: self.out.pop(name)),
            )
            refusals[name] = take_out(node, POLICY)
            with self._changed:
                self._running -= 1
                self._next()

        threads = [threading.Thread(target=run, args=(name,), daemon=True) for name in self._names]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        return refusals

    def _list(self):
        return [GpuNode(name, frozenset(), self.out.get(name)) for name in self._names]

    def _in_turn(self, name, request):
        with self._changed:
            self._waiting.add(name)
            self._next()
            self._changed.wait_for(lambda: self._turn == name)
            self._waiting.remove(name)
            self._turn, self._clock = None, self._clock + 1
            answer = request()
            self.most_out = max(self.most_out, len(self.out))
            return answer

    def _next(self):
        if self._waiting and len(self._waiting) == self._running:
            self._turn = self._choose(sorted(self._waiting))
            self._changed.notify_all()


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(module, "time", types.SimpleNamespace(sleep=lambda seconds: None))


@pytest.mark.parametrize("seed", range(50))
def test_in_any_order_no_more_than_the_limit_stay_out(no_waiting, seed):
    random = Random(seed)
    cluster = Cluster(16, random.choice)
    refusals = cluster.fail_everywhere()
    assert len(cluster.out) <= 4
    assert cluster.out.keys() == {name for name, refusal in refusals.items() if refusal is None}


def test_in_lockstep_all_go_out_for_a_moment_and_the_first_stay(no_waiting):
    served = collections.Counter()

    def least_served(waiting):
        served[name := min(waiting, key=served.__getitem__)] += 1
        return name

    cluster = Cluster(16, least_served)
    cluster.fail_everywhere()
    assert (cluster.most_out, sorted(cluster.out)) == (16, ["n00", "n01", "n02", "n03"])


@pytest.mark.parametrize(("ages", "back"), [([60], ["n2", "n3"]), ([3600], []), ([86400, 5], [])])
def test_an_overshoot_is_undone_by_the_latest_unless_a_fault_is_old(ages, back):
    nodes = [GpuNode(f"n{n}", frozenset(), int(time.time()) - 4 + n) for n in range(4)]
    faults = [replace(found("gpu_lost", A), since=time.time() - age) for age in ages]
    put_back = []
    for name, _, _ in nodes:
        scheduler = types.SimpleNamespace(
            node=name, nodes=lambda: nodes, put_back=partial(put_back.append, name)
        )
        assert (reconsider(scheduler, POLICY, faults) is not None) == (name in back)
    assert put_back == back
