"""Reading sysfs and procfs, where any file may be absent, refused or nonsense.

Paths are plain strings: pathlib would cost more than the reads do.
"""

import os
from collections.abc import Mapping
from typing import TypeVar

from gpuwatchd.model.text import printable

_MAX_BYTES = 1 << 16
# Drivers say "unavailable" with all bits set.
_SENTINELS = (2**32 - 1, 2**64 - 1)

T = TypeVar("T")


def read_bytes(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOCTTY)
    try:
        return os.read(descriptor, _MAX_BYTES)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str | None:
    try:
        return read_bytes(path).decode(errors="replace").strip("\0 \t\r\n")
    except OSError:
        return None


def read_label(path: str) -> str | None:
    return label(read_text(path))


def read_int(path: str, base: int = 10) -> int | None:
    return parse_int(read_text(path), base)


def read_pairs(path: str, separator: str) -> dict[str, str]:
    return parse_pairs(read_text(path) or "", separator)


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def label(text: str | None) -> str | None:
    """A device's own words, made safe to show."""
    return printable(text or "", 128) or None


def parse_int(text: str | None, base: int = 10) -> int | None:
    # `int` also takes "1_0" and the digits of other scripts, which no driver writes.
    if text is None or "_" in text or not text.isascii():
        return None
    try:
        return measured(int(text, base))
    except ValueError:
        return None


def parse_pairs(text: str, separator: str) -> dict[str, str]:
    lines = (line.partition(separator) for line in text.splitlines())
    return {key.strip(): value.strip() for key, found, value in lines if found}


def measured(value: int | None) -> int | None:
    """`value`, unless it is a way of saying that there is none."""
    return value if value is not None and 0 <= value < 2**64 and value not in _SENTINELS else None


def scaled(value: int | None, divisor: float) -> float | None:
    return None if value is None else value / divisor


def ratio(percent: int | None) -> float | None:
    return percent / 100 if percent is not None and 0 <= percent <= 100 else None


def present(values: Mapping[str, T | None]) -> dict[str, T]:
    return {key: value for key, value in values.items() if value is not None}
