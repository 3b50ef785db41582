"""The limits in docs/configuration.md, on either side of each, where no other test holds them."""

import gzip
import os
import sys

import pytest

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.serving import ServingSettings
from gpuwatchd.config.settings import Settings
from gpuwatchd.config.toml_file import read_toml
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.export.web.access import load_access
from gpuwatchd.host.amd.ras import RasReader
from gpuwatchd.host.attributes import read_label, read_text
from gpuwatchd.host.job_logs import JobLogs, Positions
from gpuwatchd.host.paths import read_host_text
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.model.text import printable
from gpuwatchd.process.child import Child
from gpuwatchd.process.output import CappedOutput
from gpuwatchd.stack.readers.modules import read_module
from gpuwatchd.upgrade.documents import read_snapshot
from gpuwatchd.worker.stack.ids_table import read_table
from tests.support.stack import MI210, TABLE, put

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(scope="module")
def classifier():
    return Classifier()


def test_a_toml_file(tmp_path):
    assert read_toml(put(tmp_path / "a", "#" * MIB), Settings) == Settings()
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read_toml(put(tmp_path / "a", "#" * (MIB + 1)), Settings)


@pytest.mark.parametrize(("inside", "outside"), [("1ms", "0.9ms"), ("3650d", "3650d 1s")])
def test_a_duration(inside, outside):
    assert str(Duration.parse(inside)) == inside
    with pytest.raises(ValueError, match="from 1ms to 3650d"):
        Duration.parse(outside)


@pytest.mark.parametrize(("gap", "found"), [(1970, True), (2000, False)])
def test_how_far_back_a_rule_looks(classifier, gap, found):
    log = "in set_rng_state_all\n" + "x" * gap + "\nIndexError: tuple index out of range\n"
    assert bool(classifier.classify(log, source="job").root) == found


@pytest.mark.parametrize(
    ("before", "after", "found"), [(63, 200, True), (200, 63, True), (65, 65, False)], ids=str
)
def test_where_wrapped_lines_are_rejoined(classifier, before, after, found):
    line = "x" * (KIB - 1) + "\n"
    log = line * before + "the kernel made an illegal\nmemory access\n" + line * after
    assert bool(classifier.classify(log, source="job").root) == found


def test_the_evidence_of_a_finding(classifier):
    log = "".join(f"NVRM: Xid (PCI:0000:1a:00): {code}, {'x' * 900}\n" for code in range(900, 910))
    (found,) = classifier.classify(log, source="job").findings
    assert (found.count, [len(line.rstrip("…")) for line in found.evidence]) == (10, [500] * 5)


def test_kinds_of_message_in_a_job(classifier):
    log = "".join(f"NVRM: Xid (PCI:{domain:04x}:3b:00): 31, x\n" for domain in range(600))
    counts = sorted(found.count for found in classifier.classify(log, source="job").findings)
    assert counts == [1] * 500 + [100]


@pytest.mark.parametrize(("padding", "found"), [(4000, True), (4096, False)])
def test_a_kernel_message(classifier, padding, found):
    assert bool(classifier.match_kernel(f"NVRM: {'x' * padding} Xid (PCI:0000:1a:00): 79, x")) == found


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatchd.host.job_logs._QUIET_SECONDS", 0)
    logs = JobLogs([f"{tmp_path}/*.out"], Positions())
    assert list(logs.read()) == []
    yield lambda: dict(logs.read())
    logs.close()


def test_the_new_text_of_a_followed_log(tmp_path, follow):
    put(tmp_path / "a.out", "start" + "x" * (8 * MIB - 3) + "end")
    assert list(follow().values()) == [b"x" * (8 * MIB - 3) + b"end"]


def test_the_number_of_followed_logs(tmp_path, follow):
    for number in range(2001):
        os.utime(put(tmp_path / f"{number}.out", "x"), (number, number))
    assert set(follow()) == {f"{tmp_path}/{number}.out" for number in range(1, 2001)}


def test_a_childs_output():
    output = CappedOutput()
    output.add(b"a" * 16 * KIB + b"b" * 7 + b"c" * 48 * KIB)
    assert output.text() == "a" * 16 * KIB + "\n[7 bytes left out]\n" + "c" * 48 * KIB


def test_a_childs_message():
    child = Child([sys.executable, "-S", "-c", f"print('a' * {4 * MIB}); print('b' * {5 * MIB})"])
    lines = []
    while not child.ended():
        lines += child.read_lines(0.1)
    assert child.stop() == []
    whole, *pieces = lines + child.read_lines(0)
    assert (len(whole), len(pieces), sum(map(len, pieces))) == (4 * MIB, 2, 5 * MIB)


def test_a_sysfs_file_and_a_name_in_it(tmp_path):
    path = str(put(tmp_path / "product_name", "x" * MIB))
    assert (len(read_text(path)), read_label(path)) == (64 * KIB, "x" * 127 + "…")


@pytest.mark.parametrize(("pages", "counted"), [(MIB // 28, MIB // 28), (MIB // 28 + 1, None)])
def test_the_list_of_bad_pages(tmp_path, pages, counted):
    put(tmp_path / "ras/gpu_vram_bad_pages", "0x00001a2b : 0x00001000 : R\n" * pages)
    assert RasReader().add_to(Readings(), str(tmp_path)).retired_pages == counted


def test_amdgpu_ids(tmp_path):
    def table(size):
        return read_table(str(put(tmp_path / "amdgpu.ids", TABLE.ljust(size, "#"))), [MI210])

    assert table(4 * MIB)["names"] == {MI210: "AMD Instinct MI210"}
    assert "over the limit of 4 MiB" in table(4 * MIB + 1)["faults"][MI210]


def test_a_system_file(tmp_path):
    put(tmp_path / "pci.ids", "x" * (8 * MIB + 1))
    assert len(read_host_text(str(tmp_path), "/pci.ids")) == 8 * MIB


@pytest.mark.parametrize(("mebibytes", "version"), [(255, "560.1"), (256, None)])
def test_a_kernel_module(tmp_path, mebibytes, version):
    put(tmp_path / "sys/module/nvidia/version", "550.1")
    packed = gzip.compress(bytes(MIB)) * mebibytes + gzip.compress(b"\0version=560.1\0")
    put(tmp_path / "lib/modules/6.8/extra/nvidia.ko.gz", packed)
    assert read_module(str(tmp_path), "nvidia", "6.8").disk_version == version


def test_a_snapshot(tmp_path):
    path = put(tmp_path / "a.json", "")
    for size, fault in ((64 * MIB, "truncated"), (64 * MIB + 1, "at most 64 MiB")):
        os.truncate(path, size)
        with pytest.raises(UsageError, match=fault):
            read_snapshot(path)


def test_a_token(tmp_path):
    def load(size):
        return load_access(ServingSettings(token_file=str(put(tmp_path / "token", "x" * size, 0o600))))

    assert load(4096).token == b"x" * 4096
    with pytest.raises(UsageError, match="at most 4096"):
        load(4097)


def test_any_text_that_is_shown():
    assert (printable("x" * 2000), printable("x" * 2001)) == ("x" * 2000, "x" * 1999 + "…")
