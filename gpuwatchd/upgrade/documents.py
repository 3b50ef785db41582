"""Snapshots as files: encoding them, and reading one that may be anything."""

import contextlib
import json
import os
import re
import stat
from pathlib import Path

import msgspec

from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.snapshot import FORMAT, VERSION, Snapshot

MAX_MIB = 64
_HEAD_CHARACTERS = 200
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_TRUNCATED = "is truncated; copy it again, or take a new snapshot"


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return msgspec.json.format(msgspec.json.encode(snapshot), indent=1) + b"\n"


def read_snapshot(path: Path) -> Snapshot:
    try:
        with open(path, "rb") as file:
            details = os.fstat(file.fileno())
            too_big = stat.S_ISREG(details.st_mode) and details.st_size > MAX_MIB << 20
            data = b"" if too_big else b"".join(_chunks(file.fileno()))
    except OSError as error:
        raise UsageError(f"cannot read the snapshot {path}: {error.strerror}") from None
    if too_big or len(data) > MAX_MIB << 20:
        raise UsageError(f"{path} is too large for a snapshot, which has at most {MAX_MIB} MiB")
    return decode_snapshot(data, str(path))


def _chunks(descriptor: int) -> list[bytes]:
    """Of a pipe too, as far as just beyond the limit."""
    chunks, size = [], 0
    while size <= MAX_MIB << 20 and (chunk := os.read(descriptor, 1 << 16)):
        chunks.append(chunk)
        size += len(chunk)
    return chunks


def decode_snapshot(data: bytes, name: str) -> Snapshot:
    # An editor or PowerShell may have added a byte order mark, or changed the encoding.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        _check_header(msgspec.json.decode(text, type=_Header), name)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{name} {_why_unreadable(text, error)}") from None
    try:
        snapshot = msgspec.json.decode(text, type=Snapshot)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{name} is a damaged snapshot: {error}") from None
    if flaw := _contradiction(snapshot):
        raise UsageError(f"{name} is a damaged snapshot: {flaw}")
    return snapshot


def _check_header(header: _Header, name: str) -> None:
    if header.format != FORMAT:
        raise UsageError(f"{name} is JSON, but not a gpuwatchd snapshot; make one with `gpuwatchd snapshot`")
    if type(header.version) is not int or header.version < 1:
        raise UsageError(f"{name} is a damaged snapshot: it has no format version")
    if header.version > VERSION:
        raise UsageError(
            f"{name} is in a newer format, version {header.version!s:.20}, and this gpuwatchd reads up to "
            f"{VERSION}; upgrade gpuwatchd"
        )


def _why_unreadable(text: str, error: Exception) -> str:
    # A crash can leave the rest of a file as zeros.
    if not (text := text.rstrip("\0 \t\r\n")):
        return "is empty, so truncated or never written; take a new snapshot"
    opening = re.sub(r"\s", "", text[:_HEAD_CHARACTERS])
    if not _MARK.search(text) and not f'{{"format":"{FORMAT}"'.startswith(opening):
        return "is not a gpuwatchd snapshot; make one with `gpuwatchd snapshot`"
    with contextlib.suppress(RecursionError):
        try:
            # Without the start of a number that the cut has left unfinished.
            msgspec.json.decode(re.sub(r"(?<=\d)(\.|[eE][-+]?)$", "", text), type=_Header)
        except msgspec.DecodeError as again:
            if "truncated" in str(again):
                return _TRUNCATED
    return f"is a damaged snapshot: {error}"


def _contradiction(snapshot: Snapshot) -> str | None:
    gpus = {gpu.id for gpu in snapshot.gpus}
    places = {(run.gpu, run.environment) for run in snapshot.runs}
    if len(gpus) < len(snapshot.gpus) or len(places) < len(snapshot.runs):
        return "it lists a GPU or a run twice"
    if any(gpu not in gpus or environment not in snapshot.environments for gpu, environment in places):
        return "a run names a GPU or an environment that it does not describe"
    results = (result for run in snapshot.runs for result in (*run.results, *run.timings))
    sizes = (size for each in results for size in (*each.shape.values(), each.peak_memory_bytes or 0))
    return "a size is out of range" if any(not 0 <= size < 1 << 63 for size in sizes) else None
