"""`netcheck`'s own planning and judging, on simulated nodes."""

from gpuwatchd.cluster.netcheck.launch import read_launch
from gpuwatchd.cluster.netcheck.pairing import MAX_ROUNDS, Standings
from gpuwatchd.cluster.netcheck.records import Arrival, Side
from gpuwatchd.cluster.netcheck.report import build_report, taking_part
from gpuwatchd.cluster.netcheck.rounds import join_sides

# The verdict that each fault calls for.
FAULTS = {
    "corrupts": "failed",
    "hangs": "failed",
    "crashes": "failed",
    "cannot start": "failed",
    "dies": "failed",
    "absent": "failed",
    "half speed": "slow",
}
_RATE = 200e9


def faulty_sides(ranks, faults, random):
    """Both nodes of a pair see its fault alike, unless one fails before they have met."""
    kinds = [faults.get(rank) for rank in ranks]
    if "cannot start" in kinds or "dies" in kinds:
        own = {"cannot start": Side(outcome="not_started", detail="no GPU"), "dies": None}
        sides = {rank: own.get(faults.get(rank), Side(outcome="gave_up")) for rank in ranks}
        return {rank: side for rank, side in sides.items() if side}
    for kind, outcome in (("hangs", "hung"), ("crashes", "error"), ("corrupts", "wrong_sum")):
        if kind in kinds:
            return dict.fromkeys(ranks, Side(outcome=outcome))
    rate = _RATE * random.uniform(0.9, 1.0) * (0.5 if "half speed" in kinds else 1)
    return dict.fromkeys(ranks, Side(outcome="passed", bytes_per_second=rate))


def simulate(size, faults, random, sides=faulty_sides):
    """The report on `size` nodes, of which `faults` names the bad ones by rank."""
    launch = read_launch({"RANK": "0", "WORLD_SIZE": str(size), "MASTER_ADDR": "n0", "MASTER_PORT": "1"})
    arrivals = {
        rank: Arrival(host=f"n{rank}", version="1", gpus=("a", "b"))
        for rank in range(size)
        if faults.get(rank) != "absent"
    }
    pairs = []
    for number in range(1, MAX_ROUNDS + 1):
        planned = Standings(taking_part(arrivals), pairs).next_pairs()
        busy = [rank for pair in planned for rank in pair]
        assert len(busy) == len(set(busy))
        pairs += [join_sides(number, pair, sides(pair, faults, random), arrivals) for pair in planned]
    return build_report(launch, arrivals, pairs)


def named(report):
    return {node.rank: node.verdict for node in report.nodes if node.verdict != "passed"}
