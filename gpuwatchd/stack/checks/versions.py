"""Comparing version strings."""

import re


def numbers(version: str | None) -> tuple[int, ...]:
    """The leading numbers: (6, 2, 41133) for "6.2.41133-dd7f9", and () for what is no version."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", version or "")
    return tuple(map(int, match[0].split("."))) if match else ()


def library_version(path: str | None) -> tuple[int, ...]:
    return numbers((path or "").rpartition("/")[2].partition(".so.")[2])


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
