"""Snapshots as files: encoding them, and safely reading a file that may be damaged or no snapshot at all."""

import contextlib
import errno
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpuwatchd.machines.files import is_root_in_users_folder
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
    """Read a snapshot from a file or a pipe that the user named."""
    try:
        with open(path, "rb") as file:
            return decode_snapshot(_read(file.fileno(), path), str(path))
    except OSError as error:
        raise UsageError(f"cannot read the snapshot {path}: {error.strerror}") from None


def read_stored(path: Path) -> bytes:
    """Read a file in a sub-folder of the state folder.

    The folder's owner must not be able to make root read another file through a link, or block on a pipe.
    """
    try:
        with stored_folder(path.parent) as (folder, no_follow):
            descriptor = os.open(path.name, os.O_RDONLY | os.O_NONBLOCK | no_follow, dir_fd=folder)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise UsageError(f"cannot read {path}: it is not a plain file")
            return _read(descriptor, path)
        finally:
            os.close(descriptor)
    except OSError as error:
        reason = "it is a link" if error.errno == errno.ELOOP else error.strerror
        raise UsageError(f"cannot read {path}: {reason}") from None


@contextlib.contextmanager
def stored_folder(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the folder's descriptor, and O_NOFOLLOW if root is in another user's state folder, else 0."""
    no_follow = os.O_NOFOLLOW if is_root_in_users_folder(path.parent) else 0
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | no_follow)
    try:
        yield descriptor, no_follow
    finally:
        os.close(descriptor)


def is_snapshot_file(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open(errors="replace") as file:
                return bool(_MARK.search(file.read(_HEAD_CHARACTERS)))
    return False


def _read(descriptor: int, path: Path) -> bytes:
    limit, data = MAX_MIB << 20, bytearray()
    # A pipe's size is not known beforehand.
    too_big = os.fstat(descriptor).st_size > limit
    while not too_big and (chunk := os.read(descriptor, 1 << 16)):
        data += chunk
        too_big = len(data) > limit
    if too_big:
        raise UsageError(f"{path} is too large for a snapshot, which has at most {MAX_MIB} MiB")
    return bytes(data)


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
            # First drop the dangling "." or exponent of a number that was cut short.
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
