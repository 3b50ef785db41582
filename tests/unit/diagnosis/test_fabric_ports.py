"""When an InfiniBand or RoCE port raises `network_fabric`, and what ends it."""

import pytest

from gpuwatchd.config.expect import ExpectSettings
from gpuwatchd.config.settings import Settings
from gpuwatchd.model.records import Hold
from gpuwatchd.state.conditions.evidence import MaintenanceEnded
from tests.support.doubles.infiniband import Adapter, set_default_routes
from tests.support.fabric import FabricHost

DOWN = "Port mlx5_0:1 was up and is down"


@pytest.fixture
def host(tmp_path):
    return FabricHost(tmp_path)


@pytest.fixture
def port(host):
    adapter = Adapter(host.root, "mlx5_0")
    assert host.sample() == []
    return adapter


def test_a_port_that_was_up_and_is_down_warns_the_host_until_it_is_back(host, port):
    port.down()
    [found] = host.sample()
    assert (found.cause, found.severity, found.blame, found.gpu) == (
        "network_fabric",
        "warning",
        "host",
        None,
    )
    assert (found.summary, found.evidence) == (DOWN, ("state: down; physical state: polling",))
    port.count("link_downed", 1)
    port.count("symbol_error", 65535)
    assert host.summaries() == [DOWN]
    port.up()
    assert host.sample() == []


def test_a_link_without_a_subnet_manager_gets_its_own_advice(host, port):
    port.lose_subnet_manager()
    assert "subnet manager" in host.sample()[0].advice


def test_it_is_missed_after_a_reboot_once_links_have_had_time_to_train(host, port):
    port.down()
    host.root.set_boot("second", uptime_seconds=20)
    assert host.sample() == []
    host.root.set_boot("second", uptime_seconds=400)
    assert host.summaries(380) == [DOWN]


def test_a_missing_adapter_is_known_by_its_address_when_another_takes_its_name(host, port):
    second = Adapter(host.root, "mlx5_1")
    host.sample()
    port.unplug()
    second.rename("mlx5_0")
    [found] = host.sample()
    assert (found.summary, found.subject) == (
        "Port mlx5_0:1 was up, and its adapter is no longer listed",
        f"{port.pci.id}:1",
    )


def test_a_state_that_cannot_be_read_is_no_outage(host, port):
    (port.path / "ports/1/state").unlink()
    assert host.sample() == []


@pytest.mark.parametrize("evidence", ["counted by the adapter", "counted by the interface", "seen"])
def test_three_outages_within_the_window_are_flapping(host, evidence):
    port = Adapter(host.root, "mlx5_0", link_layer="Ethernet" if "interface" in evidence else "InfiniBand")
    for outages in (1, 2, 3):
        assert host.sample() == []
        if evidence == "seen":
            port.down()
            host.sample()
            port.up()
        elif "interface" in evidence:
            port.pci.write(f"net/{port.interface}/carrier_down_count", outages)
        else:
            port.count("link_downed", outages)
    assert host.summaries() == ["Port mlx5_0:1 keeps going down"]
    assert host.summaries(1800) == ["Port mlx5_0:1 keeps going down"]
    assert host.sample(2400) == []


def test_what_happened_while_the_host_was_paused_does_not_count(host, port):
    port.count("link_downed", 9)
    port.count("symbol_error", 9000)
    host.apply(MaintenanceEnded(hold=Hold(name="ada", by="ada", since=0), log_end=None))
    assert host.sample() == []


def test_a_port_that_comes_back_slower_warns_until_it_is_accepted(host, port):
    port.up(200)
    [found] = host.sample()
    assert (found.summary, found.evidence) == (
        "Port mlx5_0:1 runs at only 200 Gb/s",
        ("it has run at 400 Gb/s",),
    )
    host.clear()
    assert host.sample()
    host.clear("network_fabric")
    assert host.sample() == []
    port.up(100)
    assert host.summaries() == ["Port mlx5_0:1 runs at only 100 Gb/s"]


def test_a_port_is_compared_only_with_its_like(host, port):
    Adapter(host.root, "mlx5_1", gbps=100, board="storage")
    Adapter(host.root, "mlx5_2", gbps=100, link_layer="Ethernet")
    assert host.sample() == []
    Adapter(host.root, "mlx5_3", gbps=200)
    [found] = host.sample()
    assert (found.summary, found.evidence) == (
        "Port mlx5_3:1 runs at only 200 Gb/s",
        ("like ports of this host run at 400 Gb/s",),
    )
    host.clear("network_fabric")
    assert host.sample() == []


def test_a_port_that_is_uncabled_on_purpose_is_forgotten(host, port):
    port.down()
    assert host.summaries() == [DOWN]
    host.clear("network_fabric")
    assert host.sample() == []


@pytest.mark.parametrize(
    ("counter", "limit"),
    [
        ("symbol_error", 120),
        ("local_link_integrity_errors", 1),
        ("link_error_recovery", 5),
        ("port_rcv_errors", 600),
    ],
)
def test_errors_warn_by_their_rise_and_not_by_their_total(host, counter, limit):
    port = Adapter(host.root, "mlx5_0")
    port.count(counter, 50_000)
    assert host.sample() == []
    port.count(counter, 50_000 + limit - 1)
    assert host.sample() == []
    port.count(counter, 50_000 + limit)
    [found] = host.sample()
    assert found.evidence[0].startswith(f"{counter} rose by {limit} within")
    assert host.sample(300)
    assert host.sample(4000) == []


def test_congestion_and_killed_jobs_raise_nothing(host, port):
    for name in ("req_cqe_error", "rnr_nak_retry_err"):
        port.count(name, 0, "hw_counters")
    host.sample()
    port.count("port_xmit_wait", 10**9)
    for name in ("req_cqe_error", "rnr_nak_retry_err"):
        port.count(name, 10**6, "hw_counters")
    assert host.sample() == []


def test_uncabled_virtual_and_management_ports_raise_nothing(host, port):
    uncabled, virtual = Adapter(host.root, "mlx5_1"), Adapter(host.root, "mlx5_2", gbps=100)
    uncabled.down()
    virtual.make_virtual()
    management = Adapter(host.root, "mlx5_3", link_layer="Ethernet")
    host.root.write("sys/class/net/vlan7/lower_bond0", "")
    host.root.write(f"sys/class/net/bond0/lower_{management.interface}", "")
    set_default_routes(host.root, vlan7=0)
    assert host.sample() == []
    uncabled.count("symbol_error", 65535)
    management.count("symbol_error", 65535)
    assert host.sample() == []
    virtual.unplug()
    management.down()
    set_default_routes(host.root)
    assert host.sample() == []


def test_a_rail_with_a_default_route_of_its_own_is_still_watched(host):
    rail = Adapter(host.root, "mlx5_0", link_layer="Ethernet")
    set_default_routes(host.root, eno1=100, **{rail.interface: 200})
    host.sample()
    rail.down()
    assert host.summaries() == [DOWN]


def test_fewer_ports_than_expected_warn_on_the_first_sample(host):
    host.settings = Settings(expect=ExpectSettings(fabric_ports=2))
    assert host.summaries() == ["0 InfiniBand or RoCE ports are up, and 2 should be"]
    Adapter(host.root, "mlx5_0")
    Adapter(host.root, "mlx5_1").make_virtual()
    assert host.summaries() == ["1 InfiniBand or RoCE ports are up, and 2 should be"]
    Adapter(host.root, "mlx5_2")
    Adapter(host.root, "mlx5_3")
    assert host.sample() == []


def test_clearing_errors_does_not_accept_a_rate_that_comes_later(host, port):
    port.count("symbol_error", 500)
    assert host.sample()
    host.clear("network_fabric")
    port.up(100)
    assert host.summaries() == ["Port mlx5_0:1 runs at only 100 Gb/s"]
