"""The UUIDs of a machine's cards, from the drivers' own files and without a vendor's library."""

import contextlib
import glob
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpuwatchd.machines.identity import read_line

# By slot. A partitioned card has several.
Cards = dict[str, tuple[str, ...]]

_READER = str(Path(__file__).with_name("card_reader.py"))
_READ_SECONDS = 3.0
_POLL_SECONDS = 0.01
_NVIDIA_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f-]+)\s*$", re.MULTILINE)


def slot_of(address: str) -> str:
    """A PCI address without its function, in which a card's partitions differ."""
    return address.partition(".")[0]


def card_files(sysroot: str) -> dict[str, str]:
    """The files that give a UUID, with their cards' slots. A sleeping card is left out, or it would wake."""
    root = glob.escape(sysroot.rstrip("/"))
    paths = (
        *glob.glob(f"{root}/proc/driver/nvidia/gpus/*/information"),
        *glob.glob(f"{root}/sys/bus/pci/devices/*/unique_id"),
    )
    addresses = {path: os.path.basename(os.path.dirname(path)) for path in paths}
    return {
        path: slot_of(address)
        for path, address in addresses.items()
        if read_line(f"{sysroot}/sys/bus/pci/devices/{address}/power/runtime_status") != "suspended"
    }


def read_cards(sysroot: str) -> Cards:
    """The cards whose UUIDs can be read in time."""
    slots = card_files(sysroot)
    nodes = glob.glob(f"{glob.escape(sysroot.rstrip('/'))}/sys/class/kfd/kfd/topology/nodes/*/properties")
    found: dict[str, set[str]] = {}
    for path, text in _read_in_child([*slots, *nodes]):
        with contextlib.suppress(ValueError, KeyError):
            slot, uuid = (slots[path], _card_uuid(text)) if path in slots else _kfd_uuid(text)
            if uuid:
                found.setdefault(slot, set()).add(uuid)
    return {slot: tuple(sorted(uuids)) for slot, uuids in sorted(found.items())}


def uuids_of(cards: Cards) -> set[str]:
    return {uuid for uuids in cards.values() for uuid in uuids}


def _card_uuid(text: str) -> str | None:
    return match[1] if (match := _NVIDIA_UUID.search(text)) else _amd_uuid(int(text, 16))


def _kfd_uuid(text: str) -> tuple[str, str | None]:
    properties = {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", text, re.MULTILINE)}
    location = properties["location_id"]
    slot = f"{properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    return slot, _amd_uuid(properties["unique_id"])


def _amd_uuid(unique_id: int) -> str | None:
    return f"GPU-{unique_id:016x}" if unique_id else None


def _read_in_child(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Reading these files calls into the driver, which may never return."""
    if not paths:
        return
    # Imported late, to keep `status` quick.
    from gpuwatchd.process.child import Child

    try:
        child = Child([sys.executable, "-I", "-S", _READER, *paths])
    except OSError:
        return
    deadline = time.monotonic() + _READ_SECONDS
    lines: list[bytes] = []
    try:
        while not child.ended() and time.monotonic() < deadline:
            lines += child.read_lines(_POLL_SECONDS)
    finally:
        child.stop(grace=0.1)
    for line in (*lines, *child.read_lines(0)):
        with contextlib.suppress(msgspec.DecodeError):
            yield msgspec.json.decode(line, type=tuple[str, str])
