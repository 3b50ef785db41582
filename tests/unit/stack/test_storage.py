"""Shared memory and caches."""

import pytest

from gpuwatchd.model.stack import HostStack, Space
from gpuwatchd.stack.stack_checks import host_findings
from tests.support.stack import judge, machine, nvidia, verdicts

MIB = 1 << 20


def space(total, free, **fields):
    return {"device": 7, "total_bytes": total * MIB, "free_bytes": free * MIB, **fields}


def cache(**fields):
    usual = {"name": "Triton", "holds": "kernels", "path": "/data/cache", "existing": "/data"}
    return usual | {"variable": "TRITON_CACHE_DIR", "configured": True, "space": space(9000, 8000)} | fields


@pytest.mark.parametrize(
    ("shared", "gpus", "expected"),
    [
        (space(8192, 500), (nvidia(),), []),
        (space(64, 64), (nvidia(),), ["notice"]),
        (space(64, 0), (nvidia(),), ["warning"]),
        (space(8192, 8000, out_of_inodes=True), (nvidia(),), ["warning"]),
        (space(64, 0), (), ["notice"]),
    ],
)
def test_the_hosts_shared_memory(shared, gpus, expected):
    findings = host_findings(HostStack(shared_memory=Space(**shared)), machine(*gpus))
    assert [each.severity for each in findings] == expected


def test_the_hosts_shared_memory_is_not_reported_again_for_each_environment():
    host = HostStack(shared_memory=Space(**space(64, 64)))
    assert judge(machine(), "cpu", host=host, shared_memory=space(64, 64)) == []
    assert judge(machine(), "cpu", host=host, shared_memory=space(64, 64, device=8)) != []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"space": space(9000, 500)}, None),
        ({"space": space(9000, 500), "holds": "models"}, ("disk_full", "notice")),
        ({"space": space(9000, 1)}, ("disk_full", "warning")),
        ({"error": "Disk quota exceeded", "refused_as_full": True}, ("disk_full", "warning")),
        ({"error": "Permission denied"}, ("kernel_cache_unusable", "warning")),
        ({"error": "Permission denied", "holds": "models"}, ("kernel_cache_unusable", "warning")),
        ({"error": "Read-only", "holds": "models", "populated": True}, ("kernel_cache_unusable", "notice")),
        (
            {"error": "Read-only", "configured": False, "space": space(9, 0)},
            ("kernel_cache_unusable", "notice"),
        ),
    ],
)
def test_caches(fields, expected):
    assert verdicts(judge(machine(), "cpu", caches=[cache(**fields)])) == ([expected] if expected else [])


def test_an_offline_environment_downloads_nothing():
    caches = [cache(holds="models", error="Permission denied")]
    findings = judge(machine(), "cpu", caches=caches, variables={"HF_HUB_OFFLINE": "1"})
    assert verdicts(findings) == [("kernel_cache_unusable", "notice")]


def test_caches_on_one_full_disk_are_one_finding():
    full = space(9000, 0)
    caches = [cache(space=full), cache(space=full, name="Inductor", path="/data/other")]
    (found,) = judge(machine(), "cpu", caches=caches)
    assert found.summary == "There is no room left for the Triton, Inductor caches"
