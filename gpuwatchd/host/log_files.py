"""Reading log files and standard input in chunks, whether compressed or not."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO, cast

from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.text import printable

STANDARD_INPUT = "-"
_CHUNK_BYTES = 256 << 10
_HEAD_BYTES = 512
_PACKED_TWICE = "is compressed twice; decompress it once first"
# Searching these as text would find nothing, which would read as good news.
_NOT_TEXT = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; pipe `zstdcat` of it to standard input",
    b"\x04\x22\x4d\x18": "is compressed with lz4; pipe `lz4cat` of it to standard input",
    b"\x1f\x9d": "is compressed with compress; pipe `zcat` of it to standard input",
    b"\x5d\0\0": "is compressed with lzma; pipe `xzcat` of it to standard input",
    b"\x1f\x8b": _PACKED_TWICE,
    b"\xfd7zXZ\0": _PACKED_TWICE,
    b"7z\xbc\xaf\x27\x1c": "is a 7-Zip archive; extract the log",
    b"Rar!\x1a\x07": "is a RAR archive; extract the log",
    b"\xd0\xcf\x11\xe0": "is an office document; save the log as text",
    b"PK\x03\x04": "is a zip archive or an office document; extract the log or save it as text",
    b"%PDF-": "is a PDF; save the log as text",
    b"\x89PNG\r\n": "is an image; give the log as text",
    b"\xff\xd8\xff": "is an image; give the log as text",
    b"\x7fELF": "is a program or a core dump; give the job's output instead",
    b"LPKSHHRH": "is a binary journal; pipe `journalctl --file` of it to standard input",
}


def read_logs(paths: Iterable[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each log's name and chunks. A file is open only while its chunks are being read."""
    for path in dict.fromkeys(paths):
        name = "stdin" if path == STANDARD_INPUT else printable(path)
        yield name, _chunks(path, name)


def _chunks(path: str, name: str) -> Iterator[bytes]:
    try:
        with _opened(path) as file:
            stream = _decompressed(file)
            chunk = stream.read(_CHUNK_BYTES)
            if problem := _why_not_text(chunk):
                raise UsageError(f"{name} {problem}")
            while chunk:
                yield chunk
                chunk = stream.read(_CHUNK_BYTES)
    except IsADirectoryError:
        raise UsageError(f"{name} is a folder; name the log files in it") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"cannot read {name}: {error.strerror}; name a readable log file") from None
        raise UsageError(
            f"{name} is compressed but damaged or cut short; copy it again, "
            "or pipe what can be decompressed to standard input"
        ) from None


def _why_not_text(head: bytes) -> str | None:
    if _is_bzip2(head):
        return _PACKED_TWICE
    return next((problem for signature, problem in _NOT_TEXT.items() if head.startswith(signature)), None)


def _is_bzip2(head: bytes) -> bool:
    return head.startswith(b"BZh") and head[4:10] == b"1AY&SY"


def _opened(path: str) -> AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return open(path, "rb")
    if sys.stdin is None:
        raise UsageError("standard input is closed; name a log file")
    return nullcontext(sys.stdin.buffer)


def _decompressed(file: BinaryIO) -> io.BufferedIOBase:
    head = file.read(_HEAD_BYTES)
    stream = _Rewound(head, file)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=cast(BinaryIO, stream))
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(cast(BinaryIO, stream))
    if _is_bzip2(head):
        return bz2.BZ2File(cast(BinaryIO, stream))
    return stream


class _Rewound(io.BufferedIOBase):
    """Gives back bytes that were already read, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def read(self, size: int | None = -1) -> bytes:
        data = self._head.read(size)
        return data + self._rest.read(-1 if size is None or size < 0 else size - len(data))
