"""Reading amdgpu.ids by libdrm's rules. A table that libdrm gives up on is malformed, however it looks."""

from __future__ import annotations

import os
import re
import stat
from typing import Any, Iterable

# AMD's packages and torch's wheels are built with the first, distributions with the second.
USUAL_TABLES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")

_MAX_BYTES = 4 << 20
# What strtol takes whole: blanks may lead but not follow, and an empty field never reaches it.
_HEX = re.compile(r"\s*\+?(0[xX])?[0-9a-fA-F]+", re.ASCII)


def card_key(device: int, revision: int) -> str:
    return f"{device:04X}:{revision:02X}"


def read_table(file: str, cards: Iterable[str]) -> dict[str, Any]:
    """Look up each of `cards`, which are made by `card_key`."""
    table: dict[str, Any] = {"path": file, "state": "unreadable"}
    try:
        # Opening a FIFO or a device could block.
        if not stat.S_ISREG(os.stat(file).st_mode):
            return {**table, "detail": "it is not a regular file"}
        with open(file, "rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(file):
            return {**table, "state": "dangling", "detail": f"it links to {os.readlink(file)}"}
        return {**table, "state": "missing"}
    except OSError as error:
        return {**table, "detail": error.strerror or str(error)}
    if len(data) > _MAX_BYTES:
        # Half of a line could pass for an entry.
        faults = dict.fromkeys(cards, "it is over the limit of 4 MiB, which no real table comes near")
        return {**table, "state": "readable", "names": {}, "faults": faults}
    text = data.decode(errors="replace")
    # libdrm takes the first line that is neither empty nor a comment for the version, whatever it holds.
    rows = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line and line[0] != "#"][1:]
    names, faults = {}, {}
    for card in cards:
        try:
            name = _look_up(rows, card)
        except ValueError as error:
            faults[card] = f"{error}{_likely_reason(text)}"
        else:
            names.update({card: name} if name else {})
    return {**table, "state": "readable", "names": names, "faults": faults}


def _look_up(rows: list[tuple[int, str]], card: str) -> str | None:
    """Like libdrm, stop at the first bad line, and read a line only as far as it matches the card."""
    if not rows:
        raise ValueError("it holds no entries")
    wanted = [int(part, 16) for part in card.split(":")]
    for number, line in rows:
        fields = [field for field in line.split(",") if field] + ["", "", ""]
        for field, expected in zip(fields, wanted):
            if not _HEX.fullmatch(field):
                raise _bad_line(number, line)
            if int(field, 16) != expected:
                break
        else:
            if not fields[2].strip():
                raise _bad_line(number, line)
            return fields[2].strip()[:200]
    return None


def _bad_line(number: int, line: str) -> ValueError:
    return ValueError(f"libdrm stops at line {number}, {line[:60]!r}, which is not 'device, revision, name'")


def _likely_reason(text: str) -> str:
    if "\0" in text:
        return "; the file is binary or UTF-16"
    if text.startswith("\ufeff"):
        return "; the file starts with a byte order mark"
    return "; the file's lines end in carriage returns" if "\r" in text else ""
