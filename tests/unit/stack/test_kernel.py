"""The kernel's age, and a driver that awaits a reboot."""

import gzip
import lzma

import pytest

from tests.support.stack import TABLE, amd, check_host, machine, nvidia, only, put, verdicts

RELEASE = "6.8.0-51-generic"


def module(version, padding=10):
    return bytes(padding) + f"\0srcversion=1.2\0rhelversion=9.4\0version={version}\0license=x\0".encode()


def install(root, path, content):
    put(root / f"lib/modules/{RELEASE}" / path, content)
    index = f"kernel/nvidia-wmi-ec-backlight.ko:\nextra/nvidia-uvm.ko: {path}\n{path}: kernel/drm.ko\n"
    put(root / f"lib/modules/{RELEASE}/modules.dep", index)


@pytest.mark.parametrize(
    ("release", "old"),
    [
        ("5.4.0-200-generic", True),
        ("4.18.0-553.el8", True),
        ("5.5.0", False),
        ("5.15.0", False),
        ("odd", False),
    ],
)
def test_a_kernel_before_5_5_is_a_notice(tmp_path, release, old):
    expected = [("kernel_too_old", "notice")] if old else []
    assert verdicts(check_host(tmp_path, machine(kernel_release=release))) == expected


@pytest.mark.parametrize(
    ("path", "pack"),
    [
        ("updates/dkms/nvidia.ko", bytes),
        ("updates/dkms/nvidia-current.ko.xz", lzma.compress),
        ("kernel/nvidia-550/nvidia.ko.gz", gzip.compress),
    ],
)
def test_a_new_module_on_disk_is_seen_without_a_restart(tmp_path, path, pack):
    put(tmp_path / "sys/module/nvidia/version", "550.54.15\n")
    install(tmp_path, path, pack(module("550.54.15")))
    assert check_host(tmp_path, machine(nvidia())) == []
    # The field straddles two chunks.
    install(tmp_path, path, pack(module("570.86.10", padding=(1 << 20) - 40)))
    found = only(check_host(tmp_path, machine(nvidia())), "reboot_pending")
    assert found.severity == "notice"
    assert found.summary == "nvidia 570.86.10 awaits a reboot; 550.54.15 is still loaded"


@pytest.mark.parametrize(("loaded", "pending"), [("6.8.5", True), ("6.10.5", False), (None, True)])
def test_dkms_tells_the_version_of_a_zstd_module(tmp_path, loaded, pending):
    put(tmp_path / "usr/share/libdrm/amdgpu.ids", TABLE)
    put(tmp_path / "sys/module/amdgpu" / ("version" if loaded else "initstate"), loaded or "live")
    install(tmp_path, "updates/dkms/amdgpu.ko.zst", b"\x28\xb5\x2f\xfd")
    records = tmp_path / "var/lib/dkms/amdgpu"
    records.mkdir(parents=True)
    (records / "kernel-6.8.0-40-generic-x86_64").symlink_to("6.3.6-1.24.04/6.8.0-40-generic/x86_64")
    (records / f"kernel-{RELEASE}-x86_64").symlink_to(f"6.10.5-2.24.04/{RELEASE}/x86_64")
    assert verdicts(check_host(tmp_path, machine(amd()))) == [("reboot_pending", "notice")] * pending


def test_a_damaged_module_says_nothing(tmp_path):
    put(tmp_path / "sys/module/nvidia/version", "550.54.15\n")
    install(tmp_path, "extra/nvidia.ko.xz", lzma.compress(module("570.86.10"))[:30])
    assert check_host(tmp_path, machine(nvidia())) == []
