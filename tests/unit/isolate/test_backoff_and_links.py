"""Cases that sit out rounds, and which GPUs a reset may take along."""

import pytest
from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.isolate.backoff import backed_off_cases, count_crashes, crashes_to_count
from gpuwatchd.isolate.links import with_linked
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import ProbeRecord
from gpuwatchd.model.results import Result
from gpuwatchd.model.state import State
from gpuwatchd.model.telemetry import Link, Readings, Route
from gpuwatchd.state.conditions.step import Step
from tests.support.scripted_trials import A, B, C, gpu

INTERVAL = 600
PLACE = {"gpu": A.id, "environment": "lab", "probe": "attention"}
CRASHING, ALIKE = "attention/flash-causal-fp16", "attention/flash-padded-fp16"


class Rounds:
    def __init__(self):
        self.state, self.now, self._crash = State(), 0, None
        found = finding("crashed", gpu=A.id, environment="lab", subject="attention")
        Step(self.state, 0, None).raise_condition(found, "probe", cases=(CRASHING,))

    def backed_off(self, environment="lab"):
        return set(backed_off_cases(self.state, A.id, environment, self.now))

    def run(self, outcome="crash", stack="one"):
        """Return whether the case ran."""
        self.now += INTERVAL
        ran = not self.backed_off()
        if ran:
            details = {"outcome": outcome, "repeated": True, "seed": self.now}
            self._crash = Result(**PLACE, case="flash-causal-fp16", backend="flash", **details)
        others = (
            Result(**PLACE, case="flash-padded-fp16", backend="flash", outcome="skipped"),
            Result(**PLACE, case="cudnn-padded-fp16", backend="cudnn", outcome="skipped"),
        )
        record = ProbeRecord(
            **PLACE, outcome=outcome, finished=self.now, stack=stack, results=(self._crash, *others)
        )
        self.state.probes[record.key] = record
        count_crashes(self.state, INTERVAL)
        assert not crashes_to_count(self.state)
        return ran


def test_the_rests_grow_up_to_a_day():
    rounds = Rounds()
    ran_in = [number for number in range(1, 600) if rounds.run()]
    assert ran_in == [1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 401, 545]
    assert (rounds.backed_off(), rounds.backed_off("other")) == ({CRASHING, ALIKE}, set())


@pytest.mark.parametrize("between", [{"outcome": "pass"}, {"stack": "two"}])
def test_only_crashes_in_a_row_on_one_stack_count(between):
    rounds = Rounds()
    assert all(rounds.run(**change) for change in ({}, {}, between, {}, {}, {}))


def test_a_rest_ends_with_its_condition_or_its_stack():
    cleared, upgraded = Rounds(), Rounds()
    for _ in range(5):
        cleared.run(), upgraded.run()
    assert cleared.backed_off()
    cleared.state.conditions.clear()
    upgraded.run(stack="two")
    assert cleared.backed_off() == upgraded.backed_off() == set()


def numbered(up=True):
    return Readings(links=(Link(kind="nvlink", name="0", up=up),))


def towards(peer):
    return Readings(links=(Link(kind="xgmi", name=peer.id, up=True),))


@pytest.mark.parametrize(
    ("readings", "linked"),
    [
        ({}, [A]),
        ({B: towards(A)}, [A, B]),
        ({A: towards(B), B: towards(C)}, [A, B, C]),
        ({A: numbered(), B: numbered(up=False), C: numbered()}, [A, C]),
        ({B: numbered(), C: numbered()}, [A]),
        (
            {
                A: Readings(
                    routes=(Route(peer=B.id, kind="pcie", hops=2), Route(peer=C.id, kind="xgmi", hops=1))
                )
            },
            [A, C],
        ),
    ],
)
def test_links(readings, linked):
    sample = HostSample(taken=0, readings={each.id: reading for each, reading in readings.items()})
    assert with_linked(A, [A, B, C], sample) == linked


def test_partitions_go_with_their_card():
    first, second = (gpu(1, id=f"{A.id}-p{number}", parent=A.id) for number in range(2))
    gpus = [replace(A, state="partitioned"), first, second, B, C]
    assert with_linked(second, gpus, HostSample(taken=0, readings={A.id: towards(B)})) == [second, first, B]
