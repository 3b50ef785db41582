"""Putting the nodes' arrivals and the pairs' results into a verdict on each node."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuwatchd.cluster.netcheck.launch import Launch, absent_hosts
from gpuwatchd.cluster.netcheck.pairing import Standings
from gpuwatchd.cluster.netcheck.records import Arrival, NodeOutcome, NodeReport, Pair, Report
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.findings import Finding

_WORST_FIRST: tuple[NodeOutcome, ...] = ("failed", "slow", "undetermined", "passed")
_WHAT_HAPPENED = {"slow": "slow", "hung": "hung", "error": "an error", "wrong_sum": "wrong sums"}
_UNHEARD = "Rank 0 hears no other node, so it may be the one that is cut off, or MASTER_ADDR is wrong."
_NONE_STARTED = "Every node failed to start, so the fault is more likely the environment's than theirs."
_TCP_ADVICE = (
    "Check that the job sees /dev/infiniband and has libibverbs, that NCCL_IB_DISABLE is unset, and that "
    "NCCL_IB_HCA and NCCL_NET do not rule the adapters out. With `NCCL_DEBUG=INFO`, NCCL's `NET/IB` lines "
    "say why."
)


def taking_part(arrivals: Mapping[int, Arrival]) -> list[int]:
    uses_gpus = _uses_gpus(arrivals)
    return [rank for rank, arrival in arrivals.items() if _obstacle(arrival, uses_gpus) is None]


def build_report(launch: Launch, arrivals: Mapping[int, Arrival], pairs: Sequence[Pair]) -> Report:
    ranks, uses_gpus = taking_part(arrivals), _uses_gpus(arrivals)
    standings = Standings(ranks, pairs)
    absent = absent_hosts(launch, {rank: each.host for rank, each in arrivals.items()})
    nodes = []
    for rank in range(launch.size):
        arrival = arrivals.get(rank)
        if arrival is None:
            nodes.append(
                NodeReport(rank=rank, host=absent.get(rank), verdict="failed", reason="it never arrived")
            )
        else:
            nodes.append(_node_report(rank, arrivals, standings, _obstacle(arrival, uses_gpus)))
    notes = list(_notes([arrivals[rank] for rank in ranks], standings))
    silent = {rank for pair in pairs for rank in pair.ranks if pair.side_of(rank).outcome == "silent"}
    if arrivals.keys() - silent == {0}:
        notes.insert(0, _UNHEARD)
        if launch.size > 2:
            nodes[1:] = (replace(node, verdict="undetermined") for node in nodes[1:])
    if len(ranks) > 1 and all(_never_started(rank, standings) for rank in ranks):
        notes.insert(0, _NONE_STARTED)
        for rank in ranks:
            nodes[rank] = replace(nodes[rank], verdict="undetermined")
    return Report(
        verdict=min((node.verdict for node in nodes), key=_WORST_FIRST.index),
        rounds=max((pair.round for pair in pairs), default=0),
        median_bus_bytes_per_second=standings.median,
        notes=tuple(notes),
        nodes=tuple(nodes),
        pairs=tuple(standings.pairs),
    )


def _never_started(rank: int, standings: Standings) -> bool:
    return any(pair.side_of(rank).outcome == "not_started" for pair in standings.pairs_of(rank))


def _uses_gpus(arrivals: Mapping[int, Arrival]) -> bool:
    return any(each.gpus for each in arrivals.values())


def _obstacle(arrival: Arrival, uses_gpus: bool) -> str | None:
    lacks_gpus = uses_gpus and not arrival.gpus
    return arrival.obstacle or ("the job has no GPU on it, but has on others" if lacks_gpus else None)


def _node_report(
    rank: int, arrivals: Mapping[int, Arrival], standings: Standings, obstacle: str | None
) -> NodeReport:
    arrival = arrivals[rank]
    verdict: NodeOutcome = "failed" if arrival.is_faulty else "undetermined"
    verdict, pairs = (verdict, []) if obstacle else standings.verdict(rank)
    # What its partners printed may be all that there is: a node that hangs prints nothing.
    sides = [
        *(pair.side_of(rank) for pair in pairs),
        *(pair.side_of(pair.partner_of(rank)) for pair in pairs),
    ]
    printed = next((side.finding for side in sides if side.finding), None)
    fallback = None if obstacle else _fallback_to_tcp(rank, arrival, standings)
    return NodeReport(
        rank=rank,
        host=arrival.host,
        verdict=verdict,
        reason=obstacle or ("" if verdict == "passed" else _reason(rank, pairs, arrivals, standings)),
        gpus=arrival.gpus,
        bus_bytes_per_second=standings.best.get(rank),
        findings=tuple(filter(None, (printed, fallback, *arrival.findings))),
    )


def _reason(rank: int, pairs: Sequence[Pair], arrivals: Mapping[int, Arrival], standings: Standings) -> str:
    if not pairs:
        return "no working node was left to pair it with"
    if pairs[0].outcome not in _WHAT_HAPPENED:
        return pairs[0].side_of(rank).detail
    partners: dict[str, list[str]] = {}
    for pair in pairs:
        partner = pair.partner_of(rank)
        partners.setdefault(_WHAT_HAPPENED[pair.outcome], []).append(
            f"{arrivals[partner].host} (rank {partner})"
        )
    told = "; ".join(f"{what} with {' and '.join(names)}" for what, names in partners.items())
    if standings.median and all(pair.outcome == "slow" for pair in pairs):
        return f"{told}, at {standings.best[rank] / standings.median:.0%} of the median pair"
    if all(each in standings.best for pair in pairs for each in pair.ranks):
        return f"{told}, but both pass with others: the fault comes and goes, or lies between them"
    return told


def _fallback_to_tcp(rank: int, arrival: Arrival, standings: Standings) -> Finding | None:
    sides = (pair.side_of(rank) for pair in standings.pairs_of(rank))
    if not (arrival.ports_up and any("Socket" in side.transports for side in sides)):
        return None
    summary = "NCCL fell back to TCP, although the node has InfiniBand or RoCE ports that are up"
    return finding("network_fabric", summary=summary, evidence=["transport: Socket"], advice=_TCP_ADVICE)


def _both_passed(pair: Pair, standings: Standings) -> bool:
    return all(standings.verdict(rank)[0] == "passed" for rank in pair.ranks)


def _notes(arrivals: Sequence[Arrival], standings: Standings) -> Iterator[str]:
    if len(arrivals) == 2 and standings.best:
        yield "Two nodes make one pair, so its speed was compared with nothing."
    elif len(arrivals) == 2:
        yield "Two nodes cannot settle which of them spoils their pair. Run it again with a third."
    elif standings.pairs and not standings.best:
        yield "No pair passed, so look at what the nodes share: the environment, its variables or a switch."
    if slow := [pair for pair in standings.pairs if pair.outcome == "slow" and _both_passed(pair, standings)]:
        yield f"Slow pairs of otherwise fast nodes: {len(slow)}. Look at the links between switches."
    if arrivals and not arrivals[0].gpus:
        yield "The job has no GPU, so gloo was used over TCP. That tests neither NCCL nor InfiniBand."
    if len({len(each.gpus) for each in arrivals}) > 1:
        yield "The job has more GPUs on some nodes than on others, which may make those with fewer look slow."
    if any(0 < each.cpus < len(each.gpus) for each in arrivals):
        yield "The job has fewer CPUs than GPUs on a node, which slows it. Try `srun --exclusive`."
    if len({each.version for each in arrivals}) > 1:
        yield "The nodes run different releases of gpuwatchd."
