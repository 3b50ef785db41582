"""The machine that a folder belongs to, and how well another sighting matches it. No I/O."""

from msgspec import Struct, field
from msgspec.structs import replace

from gpuwatchd.machines.cards import Cards, uuids_of
from gpuwatchd.machines.identity import Identity

_IDENTITIES_KEPT = 8
# Above any sum of the weights below.
SAME_BOOT = 100
# The cards outweigh the name, so that hosts which swap names keep their records; but not the name and the
# machine id together, so that a host which is given another's card keeps its own.
_BOARD, _CARDS, _NAME, _MACHINE_ID = 8, 3, 2, 2


class Owner(Struct, frozen=True, kw_only=True):
    """What is known of the machine that a folder belongs to."""

    # How it was seen in its latest boot: a container and its host see it differently.
    identities: tuple[Identity, ...] = ()
    # These two outlast boots in which they cannot be read.
    board_id: str | None = None
    cards: Cards = field(default_factory=dict)
    # Only commands that were not told of a sysroot, such as `pause`, have used the folder.
    is_assumed: bool = False

    def is_same_boot(self, seen: Identity) -> bool:
        return any(seen.is_same_boot(each) for each in self.identities)

    def was_used_here(self, seen: Identity) -> bool:
        """Whether a process on the running kernel has used the folder, under whatever sysroot."""
        return any(each.readers_boot_id == seen.readers_boot_id for each in self.identities)

    def has_most_of(self, cards: Cards) -> bool:
        """Whether most of `cards` are its own, and most of its own are among them."""
        return 2 * count_shared(self.cards, cards) > max(len(cards), len(self.cards))

    def match(self, seen: Identity, cards: Cards) -> int:
        """0 if `seen` is another machine. Otherwise, the higher the surer."""
        if self.is_same_boot(seen):
            return SAME_BOOT
        return max((self._match(known, seen, cards) for known in self.identities), default=0)

    def updated(self, seen: Identity, cards: Cards, *, is_assumed: bool) -> "Owner":
        known = [each for each in self.identities if seen.is_same_boot(each)]
        if seen not in known:
            # The first ones stay, so that a stream of containers cannot push out the host's own.
            known = [*known[: _IDENTITIES_KEPT - 1], seen]
        present = uuids_of(cards)
        absent = {slot: uuids for slot, uuids in self.cards.items() if present.isdisjoint(uuids)}
        return replace(
            self,
            identities=tuple(known),
            board_id=seen.board_id or self.board_id,
            cards=absent | cards,
            is_assumed=self.is_assumed and is_assumed,
        )

    def _match(self, known: Identity, seen: Identity, cards: Cards) -> int:
        board = _agree(self.board_id, seen.board_id)
        name, machine_id = _agree(known.host_name, seen.host_name), _agree(known.machine_id, seen.machine_id)
        shared = count_shared(self.cards, cards)
        # One card that has moved here does not make this the machine that it came from.
        mostly_its_cards = 2 * shared > len(cards)
        has_its_cards = self.has_most_of(cards)
        has_other_cards = bool(self.cards and cards and not shared)
        is_same_tree = known.sysroot == seen.sysroot
        if board is False:
            is_same = bool(name) and not has_other_cards
        elif board:
            is_same = name is not False or not has_other_cards
        elif has_its_cards or (mostly_its_cards and machine_id):
            is_same = True
        elif name and not has_other_cards:
            # Missing cards are no evidence: that is how a machine that has lost them looks.
            is_same = True
        else:
            is_same = is_same_tree and False not in (name, machine_id)
        weights = ((_BOARD, board), (_CARDS, has_its_cards), (_NAME, name), (_MACHINE_ID, machine_id))
        return 1 + sum(weight for weight, agrees in weights if agrees) if is_same else 0


def count_shared(known: Cards, cards: Cards) -> int:
    uuids = uuids_of(known)
    return sum(not uuids.isdisjoint(each) for each in cards.values())


def _agree(one: str | None, other: str | None) -> bool | None:
    return one == other if one and other else None
