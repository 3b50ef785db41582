"""Whose a folder is that names no owner, as older releases left it, judged by the GPUs that it records."""

import contextlib
import os
import sqlite3
from pathlib import Path

import msgspec
from msgspec import Struct, field

from gpuwatchd.machines.cards import Cards, slot_of
from gpuwatchd.machines.identity import Identity, read_line
from gpuwatchd.machines.owner import count_shared
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import KnownGpu

_DRIVER_FILES = ("dev/nvidiactl", "dev/kfd")


class _Probe(Struct):
    gpu: str
    boot_id: str | None = None


class _BackupTables(Struct):
    gpus: list[KnownGpu] = field(default_factory=list)


class _Backup(Struct):
    tables: _BackupTables


class Unclaimed(Struct, frozen=True):
    """The cards that a folder's database expects, and the boots in which they were probed."""

    gpus: tuple[Gpu, ...] = ()
    boot_ids: frozenset[str | None] = frozenset()

    @property
    def cards(self) -> Cards:
        return {slot_of(gpu.id): (gpu.uuid,) for gpu in self.gpus if gpu.uuid}

    def rules_out(self, cards: Cards) -> bool:
        return bool(self.cards and cards) and 2 * count_shared(self.cards, cards) < len(cards)

    def belongs_to(self, sysroot: str, seen: Identity, cards: Cards) -> bool:
        if not self.gpus:
            return True
        was_probed_in_this_boot = seen.boot_id is not None and seen.boot_id in self.boot_ids
        if was_probed_in_this_boot and seen.is_local:
            return True
        if self.cards and cards:
            return not self.rules_out(cards)
        # No UUID can be compared: the driver is dead, or the cards have none or are gone.
        has_driver = any(os.path.exists(f"{sysroot}/{name}") for name in _DRIVER_FILES)
        return (was_probed_in_this_boot and has_driver) or any(_is_on_bus(sysroot, gpu) for gpu in self.gpus)


def read_unclaimed(folder: Path) -> Unclaimed:
    """Read without locks and without creating a file, since the folder may be another machine's."""
    database, known, probes = folder / "state.db", [], []
    how = "vfs=unix-none" if os.path.exists(f"{database}-wal") else "immutable=1"
    with (
        contextlib.suppress(sqlite3.Error, msgspec.DecodeError, TypeError),
        contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=ro&{how}", uri=True)) as connection,
    ):
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        known = [msgspec.json.decode(body, type=KnownGpu) for body in _bodies(connection, "gpus")]
        probes = [msgspec.json.decode(body, type=_Probe) for body in _bodies(connection, "probes")]
    if not known:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            known = msgspec.json.decode((folder / "state.spare").read_bytes(), type=_Backup).tables.gpus
    gpus = tuple(each.gpu for each in known if not each.shelved and each.gpu.parent is None)
    return Unclaimed(gpus, frozenset(each.boot_id for each in probes if each.gpu != "cpu"))


def _bodies(connection: sqlite3.Connection, table: str) -> list[str]:
    return [body for (body,) in connection.execute(f"SELECT body FROM {table}")]


def _is_on_bus(sysroot: str, gpu: Gpu) -> bool:
    device = read_line(f"{sysroot}/sys/bus/pci/devices/{gpu.id}/device")
    return gpu.pci_device_id is not None and device == f"{gpu.pci_device_id:#06x}"
