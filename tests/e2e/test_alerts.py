"""From a fault under the real daemon, through Prometheus and Alertmanager, to a webhook."""

import contextlib
import signal
import subprocess

import pytest

from tests.e2e.prometheus_stack import Alertmanager, Prometheus, Server, Webhook
from tests.support.lab import HSA_EXCEPTION, eventually
from tests.support.monitoring_files import ALERTS, PROMETHEUS

HURRY = 20
REPORTING = "instance:gpuwatchd_reporting:info"


@pytest.fixture
def started():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(server))


@pytest.fixture
def webhook(started):
    return started(Webhook())


@pytest.fixture
def alertmanager(started, webhook, tmp_path):
    return started(Alertmanager(tmp_path, webhook, hurry=HURRY))


@pytest.fixture
def watch(started, alertmanager, tmp_path):
    def start(address, **options):
        prometheus = Prometheus(
            tmp_path / "prometheus", [address], hurry=HURRY, alertmanager=alertmanager, **options
        )
        started(prometheus).until(REPORTING)
        return prometheus

    return start


def healthy_daemon(lab):
    lab.configure("probes", full=False)
    lab.configure("isolate", automatic=False)
    lab.configure("upgrade", baselines=False)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    return daemon, daemon.url.removeprefix("http://")


def told(notification):
    return sorted(alert["annotations"]["summary"] for alert in notification["alerts"])


def test_a_planted_fault_makes_one_notification_and_resolves(lab, watch, webhook):
    gpus = [lab.add_amd(), lab.add_amd()]
    lab.configure("probes", interval="8s")
    _, host = healthy_daemon(lab)
    prometheus = watch(host)

    lab.python.plant("nll_loss_forward", "throw", text=HSA_EXCEPTION, gpu=gpus[0].uuid)
    firing = webhook.first("firing")
    assert told(firing) == [f"{host} GPU {gpus[0].id} in lab: hsa_exception"]
    assert firing["commonLabels"]["cause"] == "hsa_exception"
    assert firing["commonAnnotations"]["runbook_url"] == "docs/runbook.md#hsa_exception"

    lab.python.heal()
    assert told(webhook.first("resolved")) == told(firing)
    assert [(each["receiver"], each["status"]) for each in webhook.notifications] == [
        ("team", "firing"),
        ("team", "resolved"),
    ]
    assert (prometheus.ever_fired(), prometheus.rule_errors()) == ({"GpuwatchdHsaException"}, {})


def test_a_failed_gpu_pages_once_for_all_its_symptoms(lab, watch, webhook, alertmanager):
    failing, neighbour = lab.add_nvidia(), lab.add_nvidia()
    daemon, host = healthy_daemon(lab)
    watch(host)

    failing.set(ecc=[7, 1])
    daemon.until_health("failed")
    failing.set(retirement_pending=1, celsius=90)
    neighbour.set(nvlinks=[1, 0])
    webhook.first("firing")
    eventually(lambda: len(alertmanager.inhibited()) >= 3, "the symptoms")
    assert {(each["gpu"], each["cause"]) for each in alertmanager.inhibited()} >= {
        (failing.id, "memory_retirement"),
        (failing.id, "thermal_power"),
        (neighbour.id, "interconnect_error"),
    }
    # A warning that comes later, and arrives, shows that the earlier ones have had their time.
    alertmanager.add({"alertname": "Marker", "severity": "warning", "instance": "elsewhere"})
    eventually(lambda: len(webhook.notifications) > 1, "the marker")
    page, marker = webhook.notifications
    assert (page["receiver"], told(page)) == ("pager", [f"{host} GPU {failing.id}: ecc_uncorrectable"])
    assert marker["commonLabels"]["alertname"] == "Marker"


def test_a_users_bug_a_job_and_maintenance_tell_no_one_but_a_test_alert_arrives(lab, watch, webhook):
    gpu = lab.add_nvidia()
    daemon, host = healthy_daemon(lab)
    prometheus = watch(host)

    gpu.start_job(lab.root.add_process(4242))
    assert lab.run("pause", "--job", "7").returncode == 0
    lab.log_kernel(
        f"NVRM: Xid (PCI:{gpu.id[:-2]}): 31, pid=4242, name=python, Ch 00000008, MMU Fault: ENGINE GRAPHICS"
    )
    prometheus.until('gpuwatchd_failures_total{source="kernel"} and on (gpu) gpuwatchd_gpu_paused == 1')
    prometheus.until("gpu:gpuwatchd_busy:info")
    assert not prometheus.query("instance:gpuwatchd_paused:info")

    assert lab.run("pause", "--reason", "new driver").returncode == 0
    prometheus.until("instance:gpuwatchd_paused:info")
    gpu.card.bind(None)
    assert lab.json("selftest", "--alert")["alert"]
    assert told(webhook.first("firing")) == [f"{host} GPU {gpu.id}: selftest"]

    daemon.stop()
    # GpuwatchdDown waits for ten evaluations.
    prometheus.until("count_over_time(instance:gpuwatchd_silent:info[1h]) > 16")
    assert prometheus.ever_fired() == {"GpuwatchdTestAlert"}
    assert {each["commonLabels"]["alertname"] for each in webhook.notifications} == {"GpuwatchdTestAlert"}


def test_a_frozen_daemon_is_noticed_through_node_exporters_textfile(lab, started, watch, webhook, tmp_path):
    lab.add_amd()
    (tmp_path / "textfiles").mkdir()
    lab.configure("serving", textfile=str(tmp_path / "textfiles/gpuwatchd.prom"))
    daemon, _ = healthy_daemon(lab)
    options = (
        "--collector.disable-defaults",
        "--collector.textfile",
        "--collector.textfile.directory=textfiles",
    )
    exporter = started(Server(tmp_path, "prometheus-node-exporter", *options, ready="/metrics"))
    prometheus = watch(exporter.address, job="node")

    daemon.process.send_signal(signal.SIGSTOP)
    try:
        page = webhook.first("firing")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert (page["receiver"], page["commonLabels"]["instance"]) == ("pager", exporter.address)
    assert prometheus.ever_fired() == {"GpuwatchdDown"}


@pytest.mark.parametrize("name", ALERTS)
def test_only_critical_alerts_go_to_the_pager(name):
    severity = ALERTS[name]["labels"]["severity"]
    receiver = {"critical": "pager", "warning": "team", "info": "nobody"}[severity]
    test = ["amtool", "config", "routes", "test", f"--config.file={PROMETHEUS / 'alertmanager.yml'}"]
    for extra in ([], ["environment=lab"]):
        labels = [f"alertname={name}", f"severity={severity}", "instance=a", *extra]
        assert subprocess.check_output([*test, *labels], text=True).split() == [receiver]


def alert(name, instance, **labels):
    name = f"Gpuwatchd{name}"
    return {"alertname": name, "instance": instance, **ALERTS[name]["labels"], **labels}


def test_a_fault_of_many_hosts_or_gpus_is_one_notification(alertmanager, webhook):
    places = [(f"host{host}", str(gpu)) for host in range(3) for gpu in range(4)]
    alertmanager.add(
        *(
            alert("EnvironmentBroken", host, gpu=gpu, environment="image", cause="library_missing")
            for host, gpu in places
        ),
        *(alert("GpuFailed", "upgraded", gpu=str(gpu), cause="driver_library_mismatch") for gpu in range(8)),
        *(alert("Down", f"rack{number}") for number in range(5)),
    )
    eventually(lambda: sum(len(each["alerts"]) for each in webhook.notifications) >= 25, "every alert")
    assert sorted((each["receiver"], len(each["alerts"])) for each in webhook.notifications) == [
        ("pager", 5),
        ("pager", 8),
        ("team", 12),
    ]


LOST = ("GpuMissing", {"gpu": "0", "cause": "gpu_lost"})
HOT = ("Thermal", {"gpu": "0", "cause": "thermal_power"})
SLOW = ("GpuSlowerThanPeers", {"gpu": "0"})
REGRESSED = ("UpgradeRegression", {"gpu": "0", "environment": "lab"})
BROKEN = ("EnvironmentBroken", {"gpu": "0", "environment": "lab", "cause": "library_missing"})
TEST = ("TestAlert", {"gpu": "0", "cause": "selftest"})
# A fault, another alert on its host, and whether the first accounts for the second.
PAIRS = [
    (("Down", {}), HOT, True),
    (("Down", {}), LOST, False),
    (LOST, HOT, True),
    (LOST, ("Thermal", {"gpu": "1", "cause": "thermal_power"}), False),
    (LOST, ("GpuDegraded", {"gpu": "1", "cause": "interconnect_error"}), True),
    (LOST, ("GpuDegraded", {"cause": "no_visible_device"}), True),
    (LOST, ("GpuDegraded", {"cause": "disk_full"}), False),
    (("GpuMissing", {"cause": "gpu_lost"}), ("GpuDegraded", {"cause": "disk_full"}), False),
    (LOST, ("TelemetryStale", {"collector": "nvml"}), True),
    (LOST, TEST, False),
    (("TelemetryStale", {}), ("GpuNotVerified", {"gpu": "0"}), True),
    (BROKEN, REGRESSED, True),
    (BROKEN, ("UpgradeRegression", {"gpu": "0", "environment": "other"}), False),
    (HOT, ("GpuDegraded", {"gpu": "0", "cause": "performance_drop"}), True),
    (HOT, SLOW, True),
    (REGRESSED, SLOW, True),
    (TEST, HOT, False),
]


def test_a_fault_inhibits_its_own_symptoms_and_nothing_else(alertmanager):
    expected = []
    for number, (fault, other, explained) in enumerate(PAIRS):
        first, second = (alert(name, f"host{number}", **labels) for name, labels in (fault, other))
        alertmanager.add(first, second, second | {"instance": f"elsewhere{number}"})
        expected += [second] * explained
    eventually(lambda: len(alertmanager.inhibited()) >= len(expected), "the inhibitions")
    assert sorted(sorted(each.items()) for each in alertmanager.inhibited()) == sorted(
        sorted(each.items()) for each in expected
    )
