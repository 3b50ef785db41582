"""amdgpu.ids on the host."""

import os
import re
import subprocess

import pytest

from tests.support.stack import OLD_TABLE, TABLE, amd, check_host, machine, nvidia, put

SYSTEM = "usr/share/libdrm/amdgpu.ids"
ROCM = "opt/amdgpu/share/libdrm/amdgpu.ids"


def the_notice(root, cause, gpu=None):
    (found,) = check_host(root, machine(gpu or amd()))
    assert (found.cause, found.severity) == (cause, "notice")
    assert "does not cause crashes" in found.advice
    return found


@pytest.mark.parametrize(
    "text",
    [TABLE, TABLE.rstrip(), TABLE + "nonsense after the card\n", "1.0.0\n1111,zz\n0x740f,2,MI210\n"],
)
def test_a_table_that_libdrm_finds_the_card_in_is_fine(tmp_path, text):
    put(tmp_path / SYSTEM, text)
    assert check_host(tmp_path, machine(amd())) == []


@pytest.mark.parametrize("gpus", [(), (nvidia(),), (amd(state="unmanaged"),)])
def test_no_table_is_needed_without_an_amd_gpu(tmp_path, gpus):
    assert check_host(tmp_path, machine(*gpus)) == []


def test_a_missing_table_gives_the_cards_real_name(tmp_path):
    assert "AMD Instinct MI210" in the_notice(tmp_path, "amdgpu_ids_missing").summary


def test_an_unknown_card_is_named_from_pci_ids(tmp_path):
    vendors = (
        "1001  Other\n\t7aaa  Wrong\n1002  AMD\n# note\n\t7aa0  Near\n\t\t1002 7aaa  Sub\n\t7aaa  Navi 99\n"
    )
    put(tmp_path / "usr/share/hwdata/pci.ids", vendors)
    gpu = amd(pci_device_id=0x7AAA, name="AMD GPU 0x7aaa")
    assert "the AMD Navi 99 " in the_notice(tmp_path, "amdgpu_ids_missing", gpu).summary


def test_an_absolute_link_is_followed_inside_the_sysroot(tmp_path):
    (tmp_path / ROCM).parent.mkdir(parents=True)
    (tmp_path / ROCM).symlink_to(f"/{SYSTEM}")
    found = the_notice(tmp_path, "amdgpu_ids_missing")
    assert found.evidence == (f"/{ROCM} is dangling: it links to /{SYSTEM}",)
    put(tmp_path / SYSTEM, TABLE)
    assert check_host(tmp_path, machine(amd())) == []


@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, lambda path: put(path, TABLE, 0o600), lambda path: path.symlink_to(path.name)],
)
def test_an_unreadable_table(tmp_path, make):
    (tmp_path / SYSTEM).parent.mkdir(parents=True)
    make(tmp_path / SYSTEM)
    assert "is unreadable" in the_notice(tmp_path, "amdgpu_ids_missing").summary


@pytest.mark.parametrize(
    ("content", "evidence"),
    [
        ("", "no entries"),
        ("<html>\n<title>404</title>\n", "line 2"),
        (TABLE.replace("1111,", "11g1,"), "line 4"),
        (TABLE.replace("AMD Instinct MI210", ""), "line 5"),
        (TABLE.replace("\n", "\r\n"), "carriage returns"),
        ("\ufeff" + TABLE, "byte order mark"),
        (TABLE.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_malformed_table_says_where_libdrm_stops(tmp_path, content, evidence):
    put(tmp_path / SYSTEM, content)
    found = the_notice(tmp_path, "amdgpu_ids_stale")
    assert "malformed" in found.summary
    assert evidence in found.evidence[0]


def test_the_revision_must_match_and_the_advised_command_cures_it(tmp_path):
    put(tmp_path / SYSTEM, OLD_TABLE.rstrip())
    found = the_notice(tmp_path, "amdgpu_ids_stale")
    assert (found.gpu, found.evidence[0]) == (amd().id, "it has no entry for device 740F, revision 02")
    command = re.search("`(.*)`", found.advice)[1].replace("sudo ", "").replace("/usr", f"{tmp_path}/usr")
    subprocess.run(command, shell=True, check=True, capture_output=True)
    assert check_host(tmp_path, machine(amd())) == []


def test_an_old_table_matters_only_where_rocm_reads_it_first(tmp_path):
    put(tmp_path / ROCM, TABLE)
    put(tmp_path / SYSTEM, OLD_TABLE)
    assert check_host(tmp_path, machine(amd())) == []
    put(tmp_path / ROCM, OLD_TABLE)
    put(tmp_path / SYSTEM, TABLE)
    assert f"ln -sf /{SYSTEM} /{ROCM}" in the_notice(tmp_path, "amdgpu_ids_stale").advice
