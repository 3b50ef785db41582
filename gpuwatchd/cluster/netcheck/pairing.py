"""Which nodes to pair next, and what the pairs so far say of each node. Pure functions."""

import statistics
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuwatchd.cluster.netcheck.records import NodeOutcome, Pair

# Most jobs need two to four. The others are for small ones, where few sound nodes must be taken in turn.
MAX_ROUNDS = 6
# Of the median pair. One link at half its rate must fall below it; times on a CPU are noisier.
SLOW_BELOW = {"nccl": 0.7, "gloo": 0.5}

_TRIES, _TRIES_WHEN_SLOW = 2, 3
# Outcomes of a node's own side, in which its partner had no part.
_OWN_FAULTS = ("not_started", "silent")
_RIGHT_SUMS = ("passed", "slow")


class Standings:
    """The pairs so far, judged. A fast pair may show that an earlier one was slow, so nothing is kept."""

    def __init__(self, ranks: Iterable[int], pairs: Sequence[Pair]) -> None:
        # The bus bandwidth of each node that has given right sums with some partner.
        self.best: dict[int, float] = {}
        for pair in pairs:
            for rank in pair.ranks if pair.outcome == "passed" else ():
                self.best[rank] = max(self.best.get(rank, 0.0), pair.bus_bytes_per_second or 0.0)
        # Over each node's best pair, or the retests of a slow node would drag it down.
        self.median = statistics.median_high(self.best.values()) if self.best else None
        self._fastest = max(self.best.values(), default=0.0)
        self.pairs = [replace(pair, outcome="slow") if self._is_slow(pair) else pair for pair in pairs]
        self._pairs_of: dict[int, list[Pair]] = {rank: [] for rank in ranks}
        for pair in self.pairs:
            for rank in pair.ranks:
                self._pairs_of[rank].append(pair)
        self._fast = {rank for pair in self.pairs if pair.outcome == "passed" for rank in pair.ranks}
        # These fail by themselves.
        self._broken = {rank for rank in self._pairs_of if self._own_faults(rank)}
        # These have never given right sums, and have failed with two nodes that have.
        self._faulty = {
            rank
            for rank in self._pairs_of.keys() - self.best.keys()
            if sum(pair.partner_of(rank) in self.best for pair in self._failures(rank)) >= _TRIES
        }

    def next_pairs(self) -> list[tuple[int, int]]:
        """Disjoint pairs that have not been tried. None are left once every node is settled."""
        working = [rank for rank in self._pairs_of if rank not in self._broken and rank not in self._faulty]
        suspects = sorted(filter(self._is_suspect, working), key=self._times_tested)
        # Those with a clean record first, and of those the ones that have been tried least.
        controls = sorted(
            self._fast.intersection(working).difference(suspects),
            key=lambda rank: (bool(self._failures(rank)), self._times_tested(rank), rank),
        )
        pairs = self._match(suspects, controls)
        # Neighbours in rank mostly share a switch, so a node's second partner is half the job away.
        once = sorted(rank for rank in controls if self._times_tested(rank) < _TRIES)
        pairs += self._match(once[: len(once) // 2], once[len(once) // 2 :])
        while suspects:
            pairs += self._match([suspects.pop(0)], suspects)
        return pairs

    def verdict(self, rank: int) -> tuple[NodeOutcome, list[Pair]]:
        """With the pairs that it rests on, unless the node passed."""
        if rank in self._broken:
            return "failed", self._own_faults(rank)
        if rank in self._faulty:
            return "failed", self._failures(rank)
        # Other traffic can slow a sound pair. It cannot make one fail, so no later pass undoes that.
        unexplained = [
            pair for pair in self._failures(rank) if not self._explains(pair.partner_of(rank), pair)
        ]
        if rank in self._fast:
            return ("undetermined", unexplained) if unexplained else ("passed", [])
        slow = [p for p in self._pairs_of[rank] if p.outcome == "slow" and p.partner_of(rank) in self._fast]
        return "slow" if len(slow) >= _TRIES else "undetermined", slow + unexplained

    def pairs_of(self, rank: int) -> list[Pair]:
        return self._pairs_of[rank]

    def _is_slow(self, pair: Pair) -> bool:
        floor = SLOW_BELOW[pair.backend] * (self.median or 0.0)
        return pair.outcome == "passed" and (pair.bus_bytes_per_second or 0.0) < floor

    def _own_faults(self, rank: int) -> list[Pair]:
        return [pair for pair in self._pairs_of[rank] if pair.side_of(rank).outcome in _OWN_FAULTS]

    def _failures(self, rank: int) -> list[Pair]:
        """Its pairs that failed in a way that either node could have caused."""
        return [pair for pair in self._pairs_of[rank] if pair.outcome not in (*_RIGHT_SUMS, *_OWN_FAULTS)]

    def _explains(self, rank: int, pair: Pair) -> bool:
        """Whether this node's known fault explains the pair's failure. A dead node makes no wrong sum."""
        return rank in self._faulty or (rank in self._broken and pair.outcome != "wrong_sum")

    def _is_suspect(self, rank: int) -> bool:
        """Whether it needs another test: it has given no right sums yet, or looks slow on too few pairs."""
        if rank not in self.best:
            return True
        measured = [pair for pair in self._pairs_of[rank] if pair.outcome in _RIGHT_SUMS]
        lags = self.best[rank] < SLOW_BELOW[measured[0].backend] * self._fastest
        is_unsettled = rank not in self._fast and self.verdict(rank)[0] != "slow"
        return is_unsettled or (lags and len(measured) < _TRIES_WHEN_SLOW)

    def _times_tested(self, rank: int) -> int:
        return len(self._pairs_of[rank])

    def _match(self, ranks: list[int], partners: list[int]) -> list[tuple[int, int]]:
        """Give each of `ranks` the first of `partners` that it has not met, and take both off the lists."""
        pairs = []
        for rank in list(ranks):
            met = {pair.partner_of(rank) for pair in self._pairs_of[rank]}
            if (partner := next((each for each in partners if each not in met), None)) is not None:
                ranks.remove(rank)
                partners.remove(partner)
                pairs.append((min(rank, partner), max(rank, partner)))
        return pairs
