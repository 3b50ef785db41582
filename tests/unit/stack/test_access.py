"""Which GPUs an environment may open, and how many it sees."""

import msgspec
import pytest

from gpuwatchd.model.stack import DeviceNode, HostStack
from gpuwatchd.stack.stack_checks import host_findings, inspection_options, read_host_stack
from tests.support.doubles.sysfs import Sysroot
from tests.support.stack import amd, judge, machine, nvidia, verdicts

ADA = {"uid": 1000, "name": "ada", "gids": [1000, 44]}


def node(path, mode=0o660, **fields):
    return {"path": f"/dev/{path}", "mode": mode, "uid": 0, "gid": 109, "group": "render", **fields}


def host_with(*nodes, own_root=False):
    return HostStack(own_root=own_root, nodes=msgspec.convert(nodes, tuple[DeviceNode, ...]))


@pytest.mark.parametrize(
    ("kfd", "account", "refused"),
    [
        (node("kfd"), ADA, True),
        (node("kfd", 0o664), ADA, True),
        (node("kfd", 0o606, gid=44), ADA, True),
        (node("kfd", 0o666), ADA, False),
        (node("kfd", gid=44), ADA, False),
        (node("kfd", 0o600, uid=1000), ADA, False),
        (node("kfd", has_acl=True), ADA, False),
        (node("kfd", 0o000), {"uid": 0}, False),
    ],
)
def test_under_a_sysroot_mode_owner_and_group_decide(kfd, account, refused):
    findings = judge(
        machine(amd()), "amd", host=host_with({**kfd, "accessible": True}), account=account, nodes=[]
    )
    assert verdicts(findings) == [("device_permission", "warning")] * refused


def test_the_kernels_answer_outranks_the_mode():
    assert judge(machine(amd()), "amd", account=ADA, nodes=[node("kfd", accessible=True)]) == []


def test_a_container_is_told_the_groups_number_and_not_also_that_it_sees_no_gpu():
    (found,) = judge(
        machine(amd(0), amd(1)),
        "amd",
        kind="command",
        host=host_with(node("kfd"), own_root=True),
        account={"uid": 1000},
        nodes=[node("kfd", group="ssl-cert", accessible=False)],
        runtime={"devices": 0},
    )
    assert (found.cause, found.gpu) == ("device_permission", None)
    assert "--group-add=109" in found.advice
    assert "usermod -aG render " in found.advice


@pytest.mark.parametrize(("mode", "severity"), [(0o660, "warning"), (0o666, "notice")])
def test_one_closed_render_node_concerns_one_gpu_and_a_cgroup_may_mean_it(mode, severity):
    nodes = [node("dri/renderD128", accessible=True), node("dri/renderD129", mode, accessible=False)]
    (found,) = judge(machine(amd(0), amd(1)), "amd", account=ADA, nodes=nodes, runtime={"devices": 1})
    assert (found.gpu, found.severity) == (amd(1).id, severity)


def test_a_cgroup_that_leaves_no_gpu_is_a_warning():
    nodes = [node("kfd", 0o666, accessible=True), node("dri/renderD128", 0o666, accessible=False)]
    (found,) = judge(machine(amd()), "amd", account=ADA, nodes=nodes)
    assert found.severity == "warning"
    assert "device cgroup" in found.advice


def test_no_one_is_told_to_join_the_root_group():
    nodes = [node("nvidiactl", gid=0, group="root", accessible=False)]
    (found,) = judge(machine(nvidia()), "nvidia", account=ADA, nodes=nodes)
    assert "usermod" not in found.advice
    assert "sudo chmod 666 /dev/nvidiactl" in found.advice


@pytest.mark.parametrize(("state", "refused"), [("unmanaged", False), ("ready", True)])
def test_a_closed_nvidia_card_may_be_the_excluded_one(state, refused):
    nodes = [node("nvidia0", accessible=True), node("nvidia1", accessible=False)]
    findings = judge(machine(nvidia(0), nvidia(1, state=state)), "nvidia", account=ADA, nodes=nodes)
    assert verdicts(findings) == [("device_permission", "warning")] * refused


def test_files_that_only_root_may_open_are_noticed_on_the_host():
    assert host_findings(host_with(node("kfd")), machine(amd())) == []
    closed = host_findings(host_with(node("kfd", 0o600)), machine(amd()))
    assert verdicts(closed) == [("device_permission", "notice")]


def mig(devices):
    card = nvidia(state="partitioned")
    return machine(card, *(nvidia(id=f"{card.id}-mig{n}", parent=card.id) for n in range(devices)))


@pytest.mark.parametrize(
    ("sample", "devices", "variables", "expected"),
    [
        (machine(nvidia(0), nvidia(1)), 2, {}, []),
        (machine(nvidia(0), nvidia(1)), 1, {}, [("no_visible_device", "warning")]),
        (machine(nvidia(0), nvidia(1)), 0, {"HIP_VISIBLE_DEVICES": ""}, [("no_visible_device", "warning")]),
        (
            machine(nvidia(0), nvidia(1)),
            0,
            {"NVIDIA_VISIBLE_DEVICES": "void"},
            [("no_visible_device", "warning")],
        ),
        (machine(nvidia(0), nvidia(1)), 1, {"NVIDIA_VISIBLE_DEVICES": "1"}, [("visibility_mask", "notice")]),
        (machine(nvidia(0), nvidia(1)), 0, {"CUDA_VISIBLE_DEVICES": ""}, [("visibility_mask", "notice")]),
        (machine(nvidia(0), nvidia(1, state="unmanaged")), 1, {}, []),
        (machine(nvidia(0), nvidia(1, state="no_driver")), 1, {}, []),
        (machine(nvidia(0), nvidia(1)), 0, {"CUDA_VISIBLE_DEVICES": "2"}, [("visibility_mask", "notice")]),
        (
            machine(nvidia(0), nvidia(1)),
            0,
            {"CUDA_VISIBLE_DEVICES": "0"},
            [("no_visible_device", "warning"), ("visibility_mask", "notice")],
        ),
        (mig(3), 1, {}, [("no_visible_device", "notice")]),
        (mig(3), 0, {}, [("no_visible_device", "warning")]),
    ],
)
def test_counting_gpus(sample, devices, variables, expected):
    findings = judge(sample, "nvidia", kind="command", runtime={"devices": devices}, variables=variables)
    assert verdicts(findings) == expected


@pytest.mark.parametrize("own_root", [True, False])
def test_a_container_without_kfd_is_caught_without_counting_unless_the_host_is_elsewhere(own_root):
    host = host_with(node("kfd"), own_root=own_root)
    findings = judge(machine(amd(state="suspended")), "amd", kind="command", host=host, nodes=[])
    assert verdicts(findings) == [("no_visible_device", "warning")] * own_root


@pytest.mark.parametrize("state", ["suspended", "hung", "lost", "init_failed", "driver_mismatch"])
def test_one_fragile_gpu_stops_the_counting_of_its_vendor(state):
    sample = machine(amd(), nvidia(0), nvidia(1, state=state))
    assert inspection_options(HostStack(), sample)["countable_vendors"] == ["amd"]


@pytest.mark.parametrize(("driver", "countable"), [("amdgpu", []), ("vfio-pci", ["amd"])])
def test_an_unmanaged_gpu_is_not_woken_either(tmp_path, driver, countable):
    card = Sysroot(tmp_path).add_amd_card()
    card.bind(driver)
    card.suspend()
    sample = machine(amd(), amd(id=card.id, state="unmanaged"))
    assert inspection_options(read_host_stack(tmp_path, sample), sample)["countable_vendors"] == countable
