"""Finding a machine's own state: the named folder for the first to use it, and a sub-folder for any other."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from gpuwatchd.machines.cards import Cards, card_files, read_cards
from gpuwatchd.machines.daemon_socket import has_daemon
from gpuwatchd.machines.files import (
    OTHER_MACHINES,
    STATE_FOLDER_MODE,
    opened_folder,
    state_subfolder,
    write_atomically,
)
from gpuwatchd.machines.identity import Identity, read_identity
from gpuwatchd.machines.owner import Owner

if TYPE_CHECKING:
    from gpuwatchd.machines.unclaimed import Unclaimed

# To sample the machine; to change or only to read what is stored; or to ask the daemon.
Purpose = Literal["observe", "change", "read", "ask"]

OWNER_FILE = "machine.json"
_MAX_OWNER_BYTES = 1 << 20
_CLAIM_ATTEMPTS = 5


@dataclass(frozen=True, kw_only=True)
class StateFolder:
    """Where one command keeps its state. It is looked for, and claimed, on the first use of `path`."""

    # The folder that the options or the defaults name.
    top: Path
    purpose: Purpose
    # None if nothing names one. The command then cannot know which sysroot the daemon was given.
    sysroot: str | None = None
    is_default: bool = False
    # The service's folder, which other machines are not expected to share.
    is_system: bool = False

    @cached_property
    def path(self) -> Path:
        for _ in range(_CLAIM_ATTEMPTS):
            search = _Search(self)
            folder, is_ours = search.find()
            try:
                if is_ours and self.purpose in ("observe", "change"):
                    search.claim(folder)
            except FileExistsError:
                # Another process, perhaps on another machine, has just claimed it.
                continue
            except OSError:
                # Whoever opens the store says what is wrong with the folder, or goes on in memory.
                pass
            break
        return folder


class _Search:
    """One look through the folder and its sub-folders, which reads no more than it must."""

    def __init__(self, wanted: StateFolder) -> None:
        self._wanted = wanted
        self._top = wanted.top
        self._sysroot = wanted.sysroot or "/"
        self._seen = read_identity(self._sysroot)
        self._is_guessing = wanted.sysroot is None and wanted.purpose != "observe"
        self._owners: dict[Path, Owner | None] = {}

    def find(self) -> tuple[Path, bool]:
        """The folder to use, and whether it is this machine's rather than merely the one that is meant."""
        own = next((each for each in self._folders if self._owner(each).is_same_boot(self._seen)), None)
        if own and own != self._top and not self._owner(own).cards and not has_daemon(own):
            own = self._holder_of_our_cards() or own
        if self._is_guessing and not (own and has_daemon(own)):
            served = next(filter(has_daemon, self._used_here()), None)
            if served:
                return served, False
        if own := own or self._best_match():
            return own, True
        if meant := self._meant():
            return meant, False
        return self._new_folder(), True

    def claim(self, folder: Path) -> None:
        """Record that `folder` is this machine's. A FileExistsError says that someone else was quicker."""
        before = self._read_owner(folder)
        owner = before or Owner(cards=self._unclaimed.cards if folder == self._top else {}, is_assumed=True)
        cards = self._cards if not owner.is_same_boot(self._seen) or self._has_new_cards(owner) else {}
        owner = owner.updated(self._seen, cards, is_assumed=self._is_guessing)
        if owner == before:
            return
        self._make(folder)
        path, data = folder / OWNER_FILE, msgspec.json.encode(owner)
        try:
            write_atomically(path, data, replace=before is not None)
        except OSError as error:
            # A garbled file is replaced, and some file systems lack the links that make a claim exclusive.
            if isinstance(error, FileExistsError) and _read_owner(folder):
                raise
            write_atomically(path, data, replace=True)

    @cached_property
    def _folders(self) -> list[Path]:
        """The likeliest first, since a shared home may have one for each node of a cluster."""
        names = []
        with contextlib.suppress(OSError), opened_folder(self._top / OTHER_MACHINES) as others:
            names = [each.name for each in os.scandir(others) if each.is_dir(follow_symlinks=False)]
        prefix = f"{_readable_name(self._seen)}-"
        names.sort(key=lambda name: (not name.startswith(prefix), name))
        return [self._top, *(self._top / OTHER_MACHINES / name for name in names)]

    @cached_property
    def _cards(self) -> Cards:
        # A running daemon has claimed its folder in this boot, so to find it nobody needs the cards.
        return {} if self._wanted.purpose == "ask" else read_cards(self._sysroot)

    @cached_property
    def _unclaimed(self) -> "Unclaimed":
        # Imported late, to keep `status` quick.
        from gpuwatchd.machines.unclaimed import read_unclaimed

        return read_unclaimed(self._top)

    def _read_owner(self, folder: Path) -> Owner | None:
        if folder not in self._owners:
            self._owners[folder] = _read_owner(folder)
        return self._owners[folder]

    def _owner(self, folder: Path) -> Owner:
        return self._read_owner(folder) or Owner()

    def _used_here(self) -> Iterable[Path]:
        """With the top folder, in which an older release's daemon has recorded nothing."""
        return (each for each in self._folders if each == self._top or self._was_used_here(each))

    def _was_used_here(self, folder: Path) -> bool:
        return self._owner(folder).was_used_here(self._seen)

    def _holder_of_our_cards(self) -> Path | None:
        """As for a renamed host, which could not be told from a new one before its driver was up."""
        holders = (each for each in self._folders if self._owner(each).has_most_of(self._cards))
        return next(filter(self._match, holders), None)

    def _best_match(self) -> Path | None:
        matches = {each: self._match(each) for each in self._folders if self._read_owner(each)}
        best = max(matches, key=matches.__getitem__) if any(matches.values()) else None
        if self._top not in matches and self._adopts(has_another=best is not None):
            return self._top
        if best is None and self._is_renamed_service():
            return self._top
        return best or next(filter(self._is_only_assumed, matches), None)

    def _is_renamed_service(self) -> bool:
        """The service's folder needs no UUIDs to stay with a machine of the same id and models of card."""
        ids = {each.machine_id for each in self._owner(self._top).identities} - {None}
        is_alike = self._wanted.is_system and self._seen.machine_id in ids
        return is_alike and self._unclaimed.belongs_to(self._sysroot, self._seen, self._cards)

    def _is_only_assumed(self, folder: Path) -> bool:
        """As when `pause` came before a daemon with a sysroot: the folder is that daemon's to take."""
        owner = self._owner(folder)
        return owner.is_assumed and not owner.cards and self._was_used_here(folder)

    def _match(self, folder: Path) -> int:
        owner = self._owner(folder)
        match = owner.match(self._seen, self._cards)
        is_same_tree = any(each.sysroot == self._seen.sysroot for each in owner.identities)
        # However alike two trees are, a running daemon watches only one of them.
        return 0 if match and not is_same_tree and has_daemon(folder) else match

    def _adopts(self, *, has_another: bool) -> bool:
        """Whether the top folder, which names no owner, is this machine's."""
        unclaimed = self._unclaimed
        if has_another:
            # Only the cards' word outweighs a folder that has been this machine's so far.
            return bool(unclaimed.cards and self._cards) and not unclaimed.rules_out(self._cards)
        if self._seen.is_local and not self._is_guessing and has_daemon(self._top):
            return True
        if self._seen.is_local and self._wanted.is_system:
            return not unclaimed.rules_out(self._cards)
        return unclaimed.belongs_to(self._sysroot, self._seen, self._cards)

    def _meant(self) -> Path | None:
        """The folder that a command which samples nothing means, when none is its own machine's."""
        only_reads = self._wanted.purpose in ("read", "ask")
        if self._is_guessing and (used := next(filter(self._was_used_here, self._folders), None)):
            return used
        is_unclaimed = self._read_owner(self._top) is None
        may_use_unclaimed = self._is_guessing or self._wanted.purpose == "read"
        if is_unclaimed and may_use_unclaimed and not self._unclaimed.rules_out(self._cards):
            return self._top
        # Anyone may read a folder that they name, such as one copied from another machine.
        return self._top if self._is_guessing and only_reads and not self._wanted.is_default else None

    def _new_folder(self) -> Path:
        seen = self._seen
        # The same for every process of this boot, so that two which start together share it.
        digest = hashlib.sha256(f"{seen.boot_id} {'' if seen.is_local else seen.sysroot}".encode())
        name = f"{_readable_name(seen)}-{digest.hexdigest()[:8]}"
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folders = (self._top / OTHER_MACHINES / each for each in names)
        return next(each for each in folders if each not in self._folders or not self._read_owner(each))

    def _has_new_cards(self, owner: Owner) -> bool:
        """As when the driver was loaded after the first command of this boot."""
        return self._wanted.purpose == "observe" and not owner.cards.keys() >= {
            *card_files(self._sysroot).values()
        }

    def _make(self, folder: Path) -> None:
        with contextlib.suppress(FileExistsError):
            self._top.mkdir(STATE_FOLDER_MODE, parents=True)
        if folder != self._top:
            state_subfolder(state_subfolder(self._top, OTHER_MACHINES), folder.name, STATE_FOLDER_MODE)


def _read_owner(folder: Path) -> Owner | None:
    try:
        with open(os.open(folder / OWNER_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            owner = msgspec.json.decode(file.read(_MAX_OWNER_BYTES) or b"", type=Owner)
    except (OSError, ValueError):
        return None
    return owner if owner.identities else None


def _readable_name(identity: Identity) -> str:
    return re.sub(r"[^a-z0-9_-]", "_", (identity.host_name or "machine").partition(".")[0])[:64]
