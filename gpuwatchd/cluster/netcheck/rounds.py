"""The rounds of `netcheck`. Rank 0 plans and judges them, and every node runs its side of its pair."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar, get_args

from gpuwatchd.cluster.netcheck.pairing import MAX_ROUNDS, Standings
from gpuwatchd.cluster.netcheck.records import Arrival, Pair, Plan, Report, Side, SideOutcome
from gpuwatchd.cluster.netcheck.report import build_report, taking_part
from gpuwatchd.cluster.netcheck.side import Participant
from gpuwatchd.cluster.netcheck.store import CutOff, Store

_POLL_SECONDS = 0.2
# Enough for a node to notice that its partner has ended, to kill its own workers, and to say so.
_REPORT_SECONDS = 30
# However many nodes keep trickling in, rank 0 starts after this many times the wait.
_LONGEST_ARRIVAL = 3
_FAREWELL_SECONDS = 5

T = TypeVar("T")


def lead(me: Participant, store: Store, size_bytes: int | None, present: Callable[[Report], int]) -> int:
    """Run the rounds as rank 0. `present` prints the report and returns the exit status, for every node."""
    store.put("arrival", 0, me.node.arrival)
    arrivals = _await_arrivals(me, store)
    ranks = taking_part(arrivals)
    pairs: list[Pair] = []
    rounds = 0
    while rounds < MAX_ROUNDS and (planned := Standings(ranks, pairs).next_pairs()):
        rounds += 1
        plan = Plan(pairs=tuple(planned), size_bytes=size_bytes)
        store.put(f"plan {rounds}", 0, plan)
        deadline = time.monotonic() + _longest_round(me)
        _take_part(me, store, rounds, plan)
        sides = _await_sides(me, store, rounds, plan, deadline)
        pairs += (join_sides(rounds, pair, sides, arrivals) for pair in planned)
    # Printed first, since a launcher may end the job as soon as one node exits with an error.
    status = present(build_report(me.launch, arrivals, pairs))
    store.put(f"plan {rounds + 1}", 0, Plan(exit_status=status))
    # The store may end with this process, so the others must have read that.
    with contextlib.suppress(CutOff):
        _await_all(store, "farewell", set(arrivals) - {0}, bool, _FAREWELL_SECONDS)
    return status


def follow(me: Participant, store: Store) -> int:
    """Run the rounds that rank 0 plans, and return its exit status."""
    store.put("arrival", me.launch.rank, me.node.arrival)
    if not _await_all(store, "arrival", [0], Arrival, 2 * me.wait):
        raise CutOff(f"rank 0 at {me.launch.master} never arrived")
    patience = _LONGEST_ARRIVAL * me.wait + _longest_round(me) + _REPORT_SECONDS
    for number in range(1, MAX_ROUNDS + 2):
        plan = _await_all(store, f"plan {number}", [0], Plan, patience).get(0)
        if plan is None:
            break
        if plan.exit_status is not None:
            with contextlib.suppress(CutOff):
                store.put("farewell", me.launch.rank, True)
            return plan.exit_status
        _take_part(me, store, number, plan)
    raise CutOff(f"rank 0 at {me.launch.master} has stopped")


def join_sides(
    number: int, ranks: tuple[int, int], sides: Mapping[int, Side], arrivals: Mapping[int, Arrival]
) -> Pair:
    one, other = (sides.get(rank, Side(outcome="silent", detail="it stopped answering")) for rank in ranks)
    outcome = max(one.outcome, other.outcome, key=get_args(SideOutcome).index)
    processes = sum(max(1, len(arrivals[rank].gpus)) for rank in ranks)
    rate = min(one.bytes_per_second or 0.0, other.bytes_per_second or 0.0)
    return Pair(
        round=number,
        ranks=ranks,
        backend="nccl" if arrivals[ranks[0]].gpus else "gloo",
        outcome="hung" if outcome == "gave_up" else outcome,
        # As nccl-tests defines it, so that the figure compares with a link's rate for any number of GPUs.
        bus_bytes_per_second=rate * 2 * (processes - 1) / processes if outcome == "passed" else None,
        transports=tuple(sorted({*one.transports, *other.transports})),
        sides=(one, other),
    )


def _take_part(me: Participant, store: Store, number: int, plan: Plan) -> None:
    rank, topic = me.launch.rank, f"side {number}"
    pair = next((pair for pair in plan.pairs if rank in pair), None)
    if pair is None:
        return
    partner = pair[1] if pair[0] == rank else pair[0]

    def gave_up() -> bool:
        return any(side.outcome != "passed" for side in store.get(topic, [partner], Side).values())

    arrival = store.get("arrival", [partner], Arrival)[partner]
    store.put(topic, rank, me.run_side(f"{number}-{pair[0]}", partner, arrival, plan.size_bytes, gave_up))


def _longest_round(me: Participant) -> float:
    return 2 * me.wait + me.timeout + _REPORT_SECONDS


def _await_arrivals(me: Participant, store: Store) -> dict[int, Arrival]:
    """Wait for as long as nodes keep arriving."""
    arrivals: dict[int, Arrival] = {}
    began = latest = time.monotonic()
    while missing := set(range(me.launch.size)) - arrivals.keys():
        if news := store.get("arrival", missing, Arrival):
            arrivals, latest = arrivals | news, time.monotonic()
        elif time.monotonic() > min(latest + me.wait, began + _LONGEST_ARRIVAL * me.wait):
            break
        time.sleep(_POLL_SECONDS)
    return dict(sorted(arrivals.items()))


def _await_sides(me: Participant, store: Store, number: int, plan: Plan, deadline: float) -> dict[int, Side]:
    partners = dict(plan.pairs) | {other: one for one, other in plan.pairs}
    deadlines = dict.fromkeys(partners, deadline)
    sides: dict[int, Side] = {}
    while awaited := [rank for rank in partners if rank not in sides]:
        now = time.monotonic()
        for rank, side in store.get(f"side {number}", awaited, Side).items():
            sides[rank], partner = side, partners[rank]
            # The partner of one that failed may still be starting.
            grace = _REPORT_SECONDS + me.wait * (side.outcome != "passed")
            deadlines[partner] = min(deadlines[partner], now + grace)
        if all(rank in sides or now > deadlines[rank] for rank in awaited):
            break
        time.sleep(_POLL_SECONDS)
    return sides


def _await_all(
    store: Store, topic: str, ranks: Collection[int], kind: type[T], seconds: float
) -> dict[int, T]:
    deadline, values = time.monotonic() + seconds, store.get(topic, ranks, kind)
    while len(values) < len(ranks) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        values |= store.get(topic, set(ranks) - values.keys(), kind)
    return values
