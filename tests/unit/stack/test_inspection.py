"""Real workers in real torch releases, looking at real files."""

import grp
import os
import pwd
import sys

import pytest

from tests.support.doubles.gpu_build import gpu_build
from tests.support.doubles.sysfs import Sysroot
from tests.support.stack import (
    amd,
    check_environment,
    check_host,
    in_mount_namespace,
    machine,
    needs_root,
    nvidia,
    only,
    peer_python,
    put,
    sample_of,
    shared_library,
    verdicts,
)

HIP = "6.2.41133-dd7f9"


def apart_from_surroundings(findings):
    """Without the notices that the machine which runs the tests may truly earn."""
    local = ("shared_memory_exhausted", "disk_full", "amdgpu_ids_missing", "amdgpu_ids_stale")
    return [each for each in findings if each.severity != "notice" or each.cause not in local]


def test_a_healthy_machine_without_a_gpu_has_no_findings_and_gains_no_files(tmp_path):
    (tmp_path / "home").mkdir()
    assert apart_from_surroundings(check_environment(tmp_path, machine(), {})) == []
    assert os.listdir(tmp_path / "home") == []


def test_a_healthy_rocm_machine_under_a_sysroot_gives_no_warning_and_gets_no_context(tmp_path):
    root = Sysroot(tmp_path / "root")
    root.add_amd_card()
    root.add_amd_card()
    sample = sample_of(root)
    variables = gpu_build(tmp_path / "build", hip=HIP, architectures="gfx908 gfx90a", devices=2)
    findings = check_host(root.path, sample) + check_environment(root.path, sample, variables)
    assert apart_from_surroundings(findings) == []
    assert (tmp_path / "build/runtime-started").exists()
    assert not (tmp_path / "build/context-created").exists()


@pytest.mark.parametrize("release", [None, "torch-1.10", "torch-2.4", "torch-2.6"])
def test_every_part_answers_in_every_torch(tmp_path, release):
    python = peer_python(release) if release else sys.executable
    hip_library = shared_library(tmp_path / "rocm/lib/libamdhip64.so.5.4.50403")
    libdrm = shared_library(tmp_path / "libdrm_amdgpu.so.1", f"{tmp_path}/absent/amdgpu.ids")
    variables = gpu_build(
        tmp_path / "build", hip=HIP, architectures="gfx942", libraries=(hip_library, libdrm)
    )
    variables |= {
        "HIP_VISIBLE_DEVICES": "0",
        "HSA_OVERRIDE_GFX_VERSION": "9.0.8",
        "MIOPEN_USER_DB_PATH": str(put(tmp_path / "file", "") / "miopen"),
    }
    findings = check_environment(tmp_path, machine(amd(0), amd(1)), variables, argv=(python,))
    assert verdicts(apart_from_surroundings(findings)) == [
        ("gfx_override", "notice"),
        ("kernel_cache_unusable", "warning"),
        ("library_mismatch", "warning"),
        ("unsupported_arch", "warning"),
        ("visibility_mask", "notice"),
    ]
    assert "torch sees 1 of 2 GPUs" in only(findings, "visibility_mask").evidence
    assert f"{tmp_path}/absent/amdgpu.ids is missing" in only(findings, "amdgpu_ids_missing").evidence


def test_a_sleeping_gpu_is_not_woken_and_its_architecture_is_still_judged(tmp_path):
    variables = gpu_build(tmp_path / "build", cuda="12.4", architectures="sm_70", devices=0)
    findings = check_environment(tmp_path, machine(nvidia(0), nvidia(1, state="suspended")), variables)
    assert verdicts(apart_from_surroundings(findings)) == [("unsupported_arch", "warning")]
    assert not (tmp_path / "build/runtime-started").exists()


def test_the_runtimes_own_complaint_is_evidence_for_missing_gpus(tmp_path):
    variables = gpu_build(tmp_path / "build", cuda="12.4", devices=0, complaint="CUDA unknown error")
    found = only(check_environment(tmp_path, machine(nvidia()), variables), "no_visible_device")
    assert found.severity == "warning"
    assert "CUDA unknown error" in found.evidence


@pytest.mark.parametrize(
    ("fault", "reason"), [("abort", "died of signal 6"), ("hang", "no answer within 3 s")]
)
def test_a_driver_that_aborts_or_hangs_costs_only_the_count(tmp_path, fault, reason):
    variables = gpu_build(tmp_path / "build", cuda="12.4", architectures="sm_70", devices=fault)
    findings = check_environment(tmp_path, machine(nvidia()), variables, part_seconds=3)
    assert verdicts(apart_from_surroundings(findings)) == [
        ("unclassified", "notice"),
        ("unsupported_arch", "warning"),
    ]
    assert reason in only(findings, "unclassified").evidence[0]


def test_a_forward_compatible_libcuda_is_found_before_the_runtime_starts(tmp_path):
    library = put(tmp_path / "compat/libcuda.so.550.54.15", "")
    library.with_name("libcuda.so.1").symlink_to(library.name)
    variables = gpu_build(tmp_path / "build", cuda="12.4") | {"LD_LIBRARY_PATH": str(library.parent)}
    sample = machine(nvidia(driver="470.256.02", state="suspended"))
    found = only(check_environment(tmp_path, sample, variables), "driver_too_old")
    assert found.severity == "notice"
    assert f"the environment loads {library}" in found.evidence


def test_a_library_is_dated_by_its_rocm_installation(tmp_path):
    library = shared_library(tmp_path / "rocm/lib/librocblas.so.4")
    put(tmp_path / "rocm/.info/version", "6.4.1-83\n")
    variables = gpu_build(tmp_path / "build", hip=HIP, libraries=(library,))
    found = only(check_environment(tmp_path, machine(amd()), variables), "library_mismatch")
    assert (found.severity, found.evidence[0]) == ("notice", f"{library} is from ROCm 6.4")


def test_a_path_that_is_not_utf8_does_not_void_the_inspection(tmp_path):
    variables = {"TRITON_CACHE_DIR": str(put(tmp_path / os.fsdecode(b"caf\xe9"), ""))}
    assert (
        only(check_environment(tmp_path, machine(), variables), "kernel_cache_unusable").severity == "warning"
    )


def test_a_containers_own_shared_memory_and_caches_are_measured(tmp_path):
    full, frozen = tmp_path / "full", tmp_path / "frozen"
    full.mkdir()
    frozen.mkdir()
    argv = in_mount_namespace(
        f"mount -t tmpfs -o size=64m none /dev/shm; mount -t tmpfs -o ro,size=1m none {frozen}; "
        f"mount -t tmpfs -o size=8m none {full}; head -c 8388608 /dev/zero > {full}/model"
    )
    variables = gpu_build(tmp_path / "build", cuda="12.4")
    variables |= {"HF_HOME": str(full), "TRITON_CACHE_DIR": str(frozen / "triton")}
    findings = check_environment(tmp_path, machine(nvidia()), variables, argv=argv)
    assert verdicts(apart_from_surroundings(findings)) == [
        ("disk_full", "warning"),
        ("kernel_cache_unusable", "warning"),
    ]
    shared = only(findings, "shared_memory_exhausted")
    assert (shared.severity, shared.summary) == ("notice", "/dev/shm holds only 64 MiB")
    assert "Read-only file system" in only(findings, "kernel_cache_unusable").evidence[0]


def test_a_containers_own_device_files_are_compared_with_the_hosts(tmp_path):
    root = Sysroot(tmp_path / "root")
    root.add_amd_card()
    suspended = root.add_amd_card()
    devices = tmp_path / "dev"
    for name in ("kfd", "dri/renderD128", "null", "urandom"):
        put(devices / name, "")
    argv = in_mount_namespace(
        f"for n in null urandom; do mount --bind /dev/$n {devices}/$n; done; mount --rbind {devices} /dev"
    )
    variables = gpu_build(tmp_path / "build", hip=HIP, devices=1)
    found = only(check_environment(root.path, sample_of(root), variables, argv=argv), "no_visible_device")
    assert (found.gpu, found.summary) == (suspended.id, "The environment was not given /dev/dri/renderD129")


@needs_root
def test_permissions_are_those_of_the_environments_user(tmp_path):
    python = peer_python("torch-1.10")
    root = Sysroot(tmp_path / "root")
    root.add_amd_card()
    gid = max(group.gr_gid for group in grp.getgrall()) + 1
    root.write("etc/group", f"root:x:0:\nrender:x:{gid}:")
    for name, group in (("kfd", gid), ("dri/renderD128", pwd.getpwnam("nobody").pw_gid)):
        os.chown(root.path / "dev" / name, 0, group)
        os.chmod(root.path / "dev" / name, 0o660)
    findings = check_environment(root.path, sample_of(root), {}, argv=(python,), user="nobody")
    found = only(findings, "device_permission")
    assert (found.severity, found.summary) == ("warning", "nobody may not open /dev/kfd")
    assert "sudo usermod -aG render nobody" in found.advice
    assert only(findings, "wrong_torch_build").severity == "warning"
    # Its home does not exist, which says nothing about the lab's users.
    assert only(findings, "kernel_cache_unusable").severity == "notice"
