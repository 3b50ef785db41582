"""The notices about ACS, the IOMMU, locked memory and NVSwitches, and where each keeps silent."""

import pytest

from gpuwatchd.model.telemetry import Fabric, Link, Readings
from tests.support.doubles.infiniband import (
    ACS_ON,
    Adapter,
    add_service,
    add_switch,
    set_acs,
    set_iommu_group,
)
from tests.support.fabric import FabricHost

LINKED = Readings(links=(Link(kind="nvlink", name="0", up=True),))


@pytest.fixture
def host(tmp_path):
    return FabricHost(tmp_path)


def notices(host):
    conditions = host.sample()
    assert all((each.severity, each.gpu) == ("notice", None) for each in conditions)
    return {each.subject: each for each in conditions}


def on_one_switch(host, control=ACS_ON, **how):
    bridges = add_switch(host.root, 3)
    for bridge in bridges:
        set_acs(bridge, control, **how)
    return bridges, [host.root.add_nvidia_card(under=bridge) for bridge in bridges[:2]]


def test_acs_between_two_cards_names_the_bridges_until_it_is_turned_off(host):
    bridges, _ = on_one_switch(host)
    found = notices(host)["acs"]
    assert (found.cause, found.evidence) == (
        "peer_access_failed",
        (f"redirecting: {bridges[0].id}, {bridges[1].id}",),
    )
    assert "setpci" in found.advice
    for bridge in bridges:
        # As pci=disable_acs_redir leaves it.
        set_acs(bridge, 0x11)
    assert notices(host) == {}


def test_acs_matters_to_linked_cards_only_beside_an_adapter(host):
    bridges, cards = on_one_switch(host)
    host.readings = dict.fromkeys((card.id for card in cards), LINKED)
    assert notices(host) == {}
    Adapter(host.root, "mlx5_0", under=bridges[2])
    assert bridges[2].id in notices(host)["acs"].evidence[0]


def test_acs_does_not_matter_between_switches(host):
    for bus in (0x10, 0x20):
        [bridge] = add_switch(host.root, 1, bus)
        set_acs(bridge, ACS_ON)
        host.root.add_nvidia_card(under=bridge)
    assert notices(host) == {}


def test_without_root_acs_is_inferred_until_root_has_read_it_in_this_boot(host):
    bridges, cards = on_one_switch(host, 0, as_root=False)
    assert notices(host) == {}
    for number, card in enumerate(cards):
        set_iommu_group(card, number, "identity")
    assert notices(host)["acs"].summary.startswith("ACS was on at boot")
    for as_root in (True, False):
        for bridge in bridges:
            set_acs(bridge, 0, as_root=as_root)
        assert notices(host) == {}
    host.root.set_boot("second", uptime_seconds=4000)
    assert "acs" in notices(host)


@pytest.mark.parametrize(
    "config", [b"", b"\xff" * 4096, bytes(256) + (0x100 << 20 | 1).to_bytes(4, "little") * 960]
)
def test_a_dead_or_looping_configuration_space_is_no_acs(host, config):
    for bridge in on_one_switch(host)[0]:
        bridge.write("config", config)
    assert notices(host) == {}


def test_a_translating_iommu_matters_once_a_card_has_a_peer(host):
    first = host.root.add_amd_card()
    set_iommu_group(first, 1, "DMA-FQ")
    assert notices(host) == {}
    set_iommu_group(host.root.add_amd_card(), 2, "identity")
    found = notices(host)["iommu"]
    assert found.evidence == (f"not passed through: {first.id}",)
    assert "iommu=pt" in found.advice
    set_iommu_group(first, 1, "identity")
    assert notices(host) == {}


@pytest.mark.parametrize(
    ("path", "text"),
    [("proc/cpuinfo", "flags\t\t: fpu vme hypervisor lahf_lm"), ("sys/class/iommu/smmu3.0x05/uevent", "")],
)
def test_a_guest_or_an_arm_server_needs_both_as_they_are(host, path, text):
    for number, card in enumerate(on_one_switch(host)[1]):
        set_iommu_group(card, number, "DMA")
    assert notices(host).keys() == {"acs", "iommu"}
    host.root.write(path, text)
    assert notices(host) == {}


def test_a_low_memlock_limit_matters_only_with_a_port_that_is_up(host):
    host.root.add_nvidia_card()
    add_service(host.root, 900, "slurmd", 8 << 20)
    assert notices(host) == {}
    adapter = Adapter(host.root, "mlx5_0")
    adapter.down()
    assert notices(host) == {}
    adapter.up()
    found = notices(host)["memlock"]
    assert (found.cause, found.evidence) == ("memlock_limit", ("slurmd: 8192 KiB",))
    add_service(host.root, 900, "slurmd")
    assert notices(host) == {}


@pytest.mark.parametrize(
    ("services", "entries", "evidence"),
    [
        ({"sshd": 65536}, "# * - memlock unlimited", "sshd: 64 KiB"),
        ({"sshd": 65536}, "* soft memlock unlimited\r\n* hard memlock unlimited\r\n", None),
        ({"sshd": 65536}, "@rdma - memlock unlimited", None),
        ({"sshd": "unlimited"}, "*\t-\tmemlock\t4096  # KiB", "/etc/security/limits.d/rdma.conf: 4096 KiB"),
        ({"sshd": 65536, "slurmd": "unlimited"}, "", None),
        ({"containerd": 65536}, "", None),
        ({"containerd": 65536, "kubelet": "unlimited"}, "* - memlock unlimited", "containerd: 64 KiB"),
    ],
)
def test_the_limit_is_that_of_whatever_starts_jobs(host, services, entries, evidence):
    host.root.add_nvidia_card()
    Adapter(host.root, "mlx5_0")
    host.root.write("etc/security/limits.d/rdma.conf", entries)
    for pid, (name, limit) in enumerate(services.items(), 900):
        add_service(host.root, pid, name, limit)
    assert [found.evidence[0] for found in notices(host).values()] == ([evidence] if evidence else [])


def test_nvswitches_need_a_fabric_manager_where_the_driver_does_not_tell(host):
    card = host.root.add_nvidia_card()
    host.root.add_function("0000:c4:00.0", 0x10DE, 0x1AF1, 0x068000)
    # Root's processes are hidden.
    assert notices(host) == {}
    add_service(host.root, 1, "systemd")
    assert notices(host)["nvswitch"].cause == "fabric_manager"
    host.readings = {card.id: Readings(fabric=Fabric(state="completed"))}
    assert notices(host) == {}
    host.readings = {}
    add_service(host.root, 900, "nv-fabricmanager")
    assert notices(host) == {}
