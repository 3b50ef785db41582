import bz2
import gzip
import io
import lzma
import sys

import pytest

from gpuwatchd.host.log_files import read_logs
from gpuwatchd.model.errors import UsageError

TEXT = b"".join(b"step %d\n" % step for step in range(50_000))


def contents(*paths):
    return [(name, b"".join(chunks)) for name, chunks in read_logs(map(str, paths))]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_known_by_content_in_files_and_on_standard_input(tmp_path, monkeypatch, pack):
    path = tmp_path / "job.out"
    path.write_bytes(pack(TEXT))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pack(TEXT))))
    assert contents(path, "-", path) == [(str(path), TEXT), ("stdin", TEXT)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(TEXT)[:-500], "cut short"),
        (b"\x1f\x8b" + TEXT, "damaged"),
        (b"\x28\xb5\x2f\xfd" + TEXT, "zstdcat"),
        (gzip.compress(b"\x7fELF" + TEXT), "core dump"),
        (gzip.compress(gzip.compress(TEXT)), "compressed twice"),
        (gzip.compress(bz2.compress(TEXT)), "compressed twice"),
        (lzma.compress(TEXT, lzma.FORMAT_ALONE), "xzcat"),
        (b"\x04\x22\x4d\x18" + TEXT, "lz4cat"),
        (b"7z\xbc\xaf\x27\x1c" + TEXT, "7-Zip"),
        (b"Rar!\x1a\x07" + TEXT, "RAR"),
    ],
    ids=["cut", "damaged", "zstd", "core", "twice", "bzip2 in gzip", "lzma", "lz4", "7z", "rar"],
)
def test_what_cannot_be_read_as_text_is_refused(tmp_path, data, message):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        contents(tmp_path / "log")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent: No such file"):
        contents(tmp_path / "absent")
    with pytest.raises(UsageError, match="is a folder"):
        contents(tmp_path)
