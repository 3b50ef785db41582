"""Which nodes to pair next, and what the pairs so far say of each node. Pure functions."""

import statistics
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuwatchd.cluster.netcheck.records import NodeOutcome, Pair

# Three settle a large job. The others are for small ones, where few sound nodes must be taken in turn.
MAX_ROUNDS = 6
# Of the median pair. One link at half its rate must fall below it; times on a CPU are noisier.
SLOW_BELOW = {"nccl": 0.7, "gloo": 0.5}

_TRIES_WHEN_SLOW = 3
_FEW_NODES = 8
_OWN_FAULTS = ("not_started", "silent")


class Standings:
    """The pairs so far, judged. A fast pair may show that an earlier one was slow, so nothing is kept."""

    def __init__(self, ranks: Iterable[int], pairs: Sequence[Pair]) -> None:
        self._ranks = list(ranks)
        self.best: dict[int, float] = {}
        for pair in pairs:
            for rank in pair.ranks if pair.outcome == "passed" else ():
                self.best[rank] = max(self.best.get(rank, 0.0), pair.bus_bytes_per_second or 0.0)
        # Over each node's best pair, or the retests of a slow node would drag it down.
        self.median = statistics.median_high(self.best.values()) if self.best else None
        self._fastest = max(self.best.values(), default=0.0)
        self.pairs = [replace(pair, outcome="slow") if self._is_slow(pair) else pair for pair in pairs]
        self._pairs_of: dict[int, list[Pair]] = {rank: [] for rank in self._ranks}
        for pair in self.pairs:
            for rank in pair.ranks:
                self._pairs_of[rank].append(pair)
        # Those that fail without a partner's help.
        self._broken = {
            rank for pair in pairs for rank in pair.ranks if pair.side_of(rank).outcome in _OWN_FAULTS
        }
        self._sound = {rank for pair in self.pairs if pair.outcome == "passed" for rank in pair.ranks}
        self._sound -= self._broken
        self._convicted = self._broken | set(filter(self._is_convicted, self._ranks))

    def next_pairs(self) -> list[tuple[int, int]]:
        """Disjoint pairs that have not been tried. None are left once every node is settled."""
        settled = {rank for rank in self._sound | self._convicted if not self._speed_is_in_doubt(rank)}
        suspects = sorted((rank for rank in self._ranks if rank not in settled), key=self._times_tested)
        # Those with a clean record first, and of those the ones that have been tried least.
        controls = sorted(
            self._sound & settled,
            key=lambda rank: (bool(self._bad_pairs(rank)), self._times_tested(rank), rank),
        )
        pairs, left = [], []
        for rank in suspects:
            if (control := self._take_stranger(rank, controls)) is None:
                left.append(rank)
            else:
                pairs.append((rank, control))
        # With so few pairs, slow nodes may have set the pace of them all.
        if len(self.best) < _FEW_NODES:
            left += (rank for rank in controls if self._times_measured(rank) < 2)
        while left:
            rank = left.pop(0)
            if (partner := self._take_stranger(rank, left)) is not None:
                pairs.append((rank, partner))
        return [(min(pair), max(pair)) for pair in pairs]

    def verdict(self, rank: int) -> tuple[NodeOutcome, list[Pair]]:
        """With the pairs that it rests on, unless the node passed."""
        bad = self._bad_pairs(rank)
        if rank in self._broken:
            return "failed", [
                pair for pair in self._pairs_of[rank] if pair.side_of(rank).outcome in _OWN_FAULTS
            ]
        # A pair with a node that has never passed says nothing against this one.
        with_sound = [pair for pair in bad if pair.partner_of(rank) in self._sound]
        failures = [pair for pair in with_sound if pair.outcome != "slow"]
        if rank in self._convicted:
            return ("failed" if failures else "slow"), with_sound
        if rank not in self._sound:
            return "undetermined", bad
        # Other traffic can slow a sound pair once. It cannot make one fail, so no later pass undoes that.
        return ("undetermined", failures) if failures else ("passed", [])

    def pairs_of(self, rank: int) -> list[Pair]:
        return self._pairs_of[rank]

    def has_passed(self, rank: int) -> bool:
        return rank in self._sound

    def _is_slow(self, pair: Pair) -> bool:
        floor = SLOW_BELOW[pair.backend] * (self.median or 0.0)
        return pair.outcome == "passed" and (pair.bus_bytes_per_second or 0.0) < floor

    def _bad_pairs(self, rank: int) -> list[Pair]:
        return [
            pair
            for pair in self._pairs_of[rank]
            if pair.outcome != "passed" and pair.side_of(pair.partner_of(rank)).outcome not in _OWN_FAULTS
        ]

    def _is_convicted(self, rank: int) -> bool:
        """It has never passed, and has spoilt two pairs with nodes that pass with others."""
        partners = {pair.partner_of(rank) for pair in self._bad_pairs(rank)}
        return rank not in self._sound and len(partners & self._sound) >= 2

    def _speed_is_in_doubt(self, rank: int) -> bool:
        """Whether it lags the fastest pair, but too seldom to rule out slow partners or other traffic."""
        if rank in self._broken or rank not in self.best:
            return False
        floor = SLOW_BELOW[self._pairs_of[rank][0].backend] * self._fastest
        return self.best[rank] < floor and self._times_measured(rank) < _TRIES_WHEN_SLOW

    def _times_measured(self, rank: int) -> int:
        return sum(pair.outcome in ("passed", "slow") for pair in self._pairs_of[rank])

    def _times_tested(self, rank: int) -> int:
        return len(self._pairs_of[rank])

    def _take_stranger(self, rank: int, candidates: list[int]) -> int | None:
        """Remove and return the first of `candidates` that `rank` has not been paired with."""
        met = {pair.partner_of(rank) for pair in self._pairs_of[rank]}
        index = next((index for index, each in enumerate(candidates) if each not in met), None)
        return None if index is None else candidates.pop(index)
