"""Where an environment's libdrm looks for amdgpu.ids."""

import ctypes.util
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuwatchd.model.environment import OpenedDevice
from gpuwatchd.model.stack import AmdCard, HostStack
from tests.support.doubles.gpu_build import gpu_build
from tests.support.stack import (
    MI210,
    OLD_TABLE,
    TABLE,
    amd,
    check_environment,
    in_mount_namespace,
    judge,
    machine,
    only,
    put,
    shared_library,
)

WALKS = ("amdgpu.ids", "/proc/self/exe")
SYSTEM_TABLE = Path("/usr/share/libdrm/amdgpu.ids")


@pytest.fixture
def prefix(tmp_path):
    """A small tree around a real interpreter, not a link to one."""
    subprocess.run([sys.executable, "-m", "venv", "--copies", "--without-pip", tmp_path / "venv"], check=True)
    return tmp_path / "venv"


def table_findings(prefix, *strings, wheel=None, **variables):
    folder = prefix.parent
    wheel = wheel or folder / "torch"
    shared_library(wheel / "lib/libdrm_amdgpu.so", *strings)
    variables |= gpu_build(folder / "build", hip="6.2.41133", installed_in=wheel)
    variables["PYTHONPATH"] += f":{Path(importlib.util.find_spec('torch').origin).parents[1]}"
    findings = check_environment(folder, machine(amd()), variables, argv=(prefix / "bin/python",))
    assert "unclassified" not in [each.cause for each in findings]
    return [each for each in findings if each.cause.startswith("amdgpu_ids")]


def test_a_wheels_libdrm_that_finds_nothing_prints_null(prefix, tmp_path):
    # The walk follows no links, to folders or to files.
    elsewhere = put(tmp_path / "elsewhere/amdgpu.ids", TABLE)
    (prefix / "linked").symlink_to(elsewhere.parent)
    (prefix / "amdgpu.ids").symlink_to(elsewhere)
    (found,) = table_findings(prefix, f"{tmp_path}/opt/amdgpu.ids", *WALKS)
    assert (found.cause, found.severity, found.environment) == ("amdgpu_ids_missing", "notice", "lab")
    assert "AMD Instinct MI210" in found.summary
    assert 'jobs print "(null): No such file or directory"' in found.evidence[-1]
    assert "does not cause crashes" in found.advice
    assert f"{tmp_path}/opt/amdgpu.ids`" in found.advice


def test_a_wheels_own_table_is_found_only_under_the_real_interpreters_prefix(prefix, tmp_path):
    strings = (f"{tmp_path}/opt/amdgpu.ids", "amdgpu.ids: No such file or directory\\n", *WALKS)
    outside = put(tmp_path / "torch/share/libdrm/amdgpu.ids", TABLE)
    (found,) = table_findings(prefix, *strings)
    assert f"ln -sf {outside} {tmp_path}/opt/amdgpu.ids" in found.advice
    assert 'jobs print "amdgpu.ids: No such file or directory"' in found.evidence[-1]
    put(prefix / "lib/torch/share/libdrm/amdgpu.ids", TABLE)
    assert table_findings(prefix, *strings, wheel=prefix / "lib/torch") == []


def test_a_table_that_the_walk_meets_is_the_one_judged(prefix, tmp_path):
    table = put(prefix / "lib/deep/down/amdgpu.ids", OLD_TABLE)
    (found,) = table_findings(prefix, f"{tmp_path}/opt/amdgpu.ids", *WALKS)
    assert (found.cause, found.summary) == (
        "amdgpu_ids_stale",
        f"{table} does not list the AMD Instinct MI210",
    )


def test_a_large_tree_is_not_walked_to_its_end(prefix, tmp_path):
    for number in range(20_001):
        os.link(prefix / "pyvenv.cfg", prefix / str(number))
    (found,) = table_findings(prefix, f"{tmp_path}/opt/amdgpu.ids", *WALKS)
    assert found.summary.startswith(f"libdrm searches all of {prefix}")


@pytest.mark.parametrize("reads_variable", [True, False])
def test_the_variable_counts_only_for_a_libdrm_that_reads_it(prefix, tmp_path, reads_variable):
    table = put(tmp_path / "mine/amdgpu.ids", TABLE)
    strings = [f"{tmp_path}/opt/amdgpu.ids", *(["AMDGPU_ASIC_ID_TABLE_PATHS"] if reads_variable else [])]
    findings = table_findings(prefix, *strings, AMDGPU_ASIC_ID_TABLE_PATHS=f"/nowhere:{table.parent}")
    assert [each.cause for each in findings] == ([] if reads_variable else ["amdgpu_ids_missing"])


def test_a_libdrm_with_its_table_compiled_in_needs_no_file(prefix):
    assert table_findings(prefix, "AMD Instinct MI210") == []


def test_a_distributions_libdrm_in_a_container_without_the_table(tmp_path):
    library = ctypes.util.find_library("drm_amdgpu")
    if not (library and SYSTEM_TABLE.exists()):
        pytest.skip("libdrm is not installed")
    argv = in_mount_namespace(f"mount -t tmpfs none {SYSTEM_TABLE.parent}")
    variables = gpu_build(tmp_path / "build", hip="6.2.41133", libraries=(library,))
    found = only(check_environment(tmp_path, machine(amd()), variables, argv=argv), "amdgpu_ids_missing")
    assert f'jobs print "{SYSTEM_TABLE}: No such file or directory"' in found.evidence[-1]
    assert "in its image" in found.advice


def generic_name_findings(real_name, table):
    gpu = amd()
    host = HostStack(amd_cards=(AmdCard(gpu=gpu.id, key=MI210, name=real_name),))
    opened = {gpu.id: OpenedDevice(name="AMD Radeon Graphics", identity_confirmed=True)}
    libdrm = {"tables": [{"path": "/opt/amdgpu.ids", **table}]}
    return judge(machine(gpu), "amd", host=host, opened=opened, libdrm=libdrm)


def test_torchs_generic_name_is_reported_although_the_table_looks_right():
    (found,) = generic_name_findings("AMD Instinct MI210", {"state": "readable", "names": {MI210: "MI210"}})
    assert found.summary == 'torch calls the AMD Instinct MI210 "AMD Radeon Graphics"'
    assert (found.severity, found.gpu) == ("notice", amd().id)


@pytest.mark.parametrize("state", ["missing", "readable"])
def test_a_generic_name_that_the_table_explains_is_not_reported_twice(state):
    (found,) = generic_name_findings("AMD Instinct MI210", {"state": state})
    assert not found.summary.startswith("torch calls")


def test_a_gpu_that_is_really_called_radeon_graphics_is_not_reported():
    name = "AMD Radeon Graphics"
    assert generic_name_findings(name, {"state": "readable", "names": {MI210: name}}) == []
