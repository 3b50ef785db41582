"""InfiniBand and RoCE ports, through the sampler, the commands and the metrics."""

import os
import shutil

import pytest

from tests.support.doubles.infiniband import Adapter
from tests.support.lab import REPOSITORY, causes, eventually, finding
from tests.support.upgrade import scripted_stack

CAPTURE = REPOSITORY.parent / "shared/captures/infiniband/class"


def values(daemon, name):
    return {(s.labels["device"], s.labels["port"]): s.value for s in daemon.series(f"fabric_port_{name}")}


def test_a_port_that_goes_down_is_shown_and_exported_and_outlasts_a_restart(lab, scripted):
    lab.add_nvidia()
    first, second = Adapter(lab.root, "mlx5_0"), Adapter(lab.root, "mlx5_1")
    Adapter(lab.root, "mlx5_2").make_virtual()
    first.count("symbol_error", 7)
    first.count("port_rcv_errors", 30)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert lab.json("expect")["expect"]["fabric_ports"] == 2

    second.down()
    assert causes(daemon.until_health("degraded")) == {"network_fabric"}
    assert values(daemon, "up") == {("mlx5_0", "1"): 1, ("mlx5_1", "1"): 0}
    assert values(daemon, "rate_bytes_per_second") == {("mlx5_0", "1"): 50e9}
    assert values(daemon, "errors_total") == {("mlx5_0", "1"): 37, ("mlx5_1", "1"): 0}
    rows = [" ".join(line.split()) for line in lab.run("status").stdout.splitlines()]
    assert "mlx5_0:1 InfiniBand 400 Gb/s 28.39.1002 7 symbol_error, 30 port_rcv_errors" in rows
    assert "mlx5_1:1 InfiniBand down 28.39.1002" in rows
    assert "400 Gb/s" in daemon.get("/")

    daemon.stop()
    daemon = lab.daemon()
    assert causes(daemon.after_readings()) == {"network_fabric"}
    second.up()
    daemon.until_health("healthy")


def test_an_adapter_that_stops_answering_spoils_no_gpus_readings_and_clears_nothing(lab, scripted):
    lab.add_nvidia()
    lab.configure("telemetry", timeout="2s")
    stuck, other = Adapter(lab.root, "mlx5_0"), Adapter(lab.root, "mlx5_1")
    daemon = lab.daemon()
    daemon.until_health("healthy")
    other.down()
    daemon.until_health("degraded")
    counter = "infiniband/mlx5_0/ports/1/counters/symbol_error"
    os.mkfifo(lab.folder / "stuck")
    (lab.folder / "stuck").replace(stuck.pci.path / counter)

    status = daemon.until(
        lambda status: "collector_failed" in causes(status, "notice") and status["gpus"][0]["readings"]
    )
    assert finding(status, "collector_failed")["subject"] == "fabric"
    assert (causes(status), values(daemon, "up")) == ({"network_fabric"}, {})
    stuck.pci.unblock(counter, 0)
    eventually(lambda: values(daemon, "up"), "the ports")


def test_a_comparison_shows_new_firmware_and_counts_a_slower_port_as_a_regression(lab):
    lab.add_nvidia()
    scripted_stack(lab, "lab")
    adapter = Adapter(lab.root, "mlx5_0")
    assert lab.run("snapshot", "before").returncode == 0
    (adapter.path / "fw_ver").write_text("28.43.1014\n")
    adapter.up(200)

    done = lab.run("compare", "before")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert any("fabric.mlx5_0.firmware 28.39.1002 28.43.1014" in row for row in rows), done.stdout
    assert any("fabric.mlx5_0:1 400 Gb/s 200 Gb/s" in row for row in rows)
    assert "network_fabric" in done.stdout
    assert done.returncode == 2


@pytest.mark.skipif(not CAPTURE.is_dir(), reason="needs the captured adapters")
def test_captured_adapters_are_read_and_raise_nothing(lab):
    lab.add_nvidia()
    shutil.copytree(CAPTURE, lab.root.path / "sys/class", dirs_exist_ok=True)
    for _ in range(2):
        status = lab.check("--no-probes")
        assert (status["exit"], status["findings"]) == (0, [])
    ports = [
        (p["device"], p["port"], p["link_layer"], p["rate_bytes_per_second"]) for p in status["fabric_ports"]
    ]
    assert ports == [
        ("hfi1_0", 1, "InfiniBand", 12.5e9),
        ("mlx4_0", 1, "InfiniBand", 5e9),
        ("mlx4_0", 2, "InfiniBand", 5e9),
        ("mlx5_0", 1, "InfiniBand", 3.125e9),
    ]
    assert status["fabric_ports"][3]["errors"]["local_ack_timeout_err"] == 131


def test_a_check_that_expects_no_ports_neither_shows_nor_ends_the_warning_about_their_number(lab):
    lab.add_nvidia()
    Adapter(lab.root, "mlx5_0")
    lab.configure("expect", fabric_ports=2)
    since = finding(lab.check("--no-probes"), "network_fabric")["since"]
    expected = lab.settings.pop("expect")
    assert lab.check("--no-probes")["findings"] == []
    lab.settings["expect"] = expected
    assert finding(lab.check("--no-probes"), "network_fabric")["since"] == since
    assert lab.events("cleared") == []
