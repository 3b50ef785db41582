"""When each alert fires and when it keeps silent, by `promtool test rules`."""

import itertools
import subprocess

import pytest

from gpuwatchd.diagnosis.causes import catalogue
from tests.e2e.rule_scenarios import DAY, GPU, HOUR, Scenario
from tests.support.monitoring_files import ALERTS, PROMETHEUS

IN_LAB = {"gpu": GPU, "environment": "lab"}
JOB = {"job": "gpuwatchd"}
RESET = {"gpu": GPU, "cause": "gpu_hang", "blame": "driver", "source": "kernel"}
# By alert: a condition that raises it, and the alert's severity.
CONDITIONS = {
    "GpuMissing": ("gpu_lost", "critical", "hardware", "critical"),
    "SilentCorruption": ("silent_corruption", "critical", "hardware", "critical"),
    "EccUncorrectable": ("ecc_uncorrectable", "critical", "hardware", "critical"),
    "GpuFailed": ("driver_not_loaded", "critical", "driver", "critical"),
    "WrongResult": ("wrong_result", "warning", "undetermined", "warning"),
    "HsaException": ("hsa_exception", "warning", "stack", "warning"),
    "BlasInitFailed": ("blas_init_failed", "warning", "undetermined", "warning"),
    "EccErrors": ("ecc_correctable", "warning", "hardware", "warning"),
    "Thermal": ("thermal_power", "warning", "hardware", "warning"),
    "NetworkFabric": ("network_fabric", "warning", "host", "warning"),
    "EnvironmentBroken": ("library_missing", "warning", "stack", "warning"),
    "GpuDegraded": ("pcie_error", "warning", "hardware", "warning"),
    "AmdgpuIds": ("amdgpu_ids_missing", "notice", "stack", "info"),
}


def regress(host):
    return host.set("comparison_verdict", 1, 5, verdict="regressed", **IN_LAB)


def add_peers(fleet, count=4):
    for number in range(count):
        fleet.host(f"peer{number}").speed(100e12)


# By alert: what goes wrong on host a, a minute before and after the alert is due, its labels, its summary.
OTHERS = {
    "GpuRecovered": (
        lambda fleet: fleet.host().set("failures_total", 1, 20, **RESET),
        (19, 20),
        {"severity": "warning", "gpu": GPU, "cause": "gpu_hang", **JOB},
        f"a GPU {GPU}: gpu_hang",
    ),
    "TestAlert": (
        lambda fleet: fleet.host().condition("selftest", "warning", "host"),
        (4, 5),
        {"severity": "warning", "gpu": GPU, "cause": "selftest", **JOB},
        f"a GPU {GPU}: selftest",
    ),
    "Down": (
        lambda fleet: fleet.host().go_down(10),
        (14, 18),
        {"severity": "critical", **JOB},
        "a: gpuwatchd is not reporting, so nothing is known of its GPUs",
    ),
    "TelemetryStale": (
        lambda fleet: fleet.host().set("collector_success", 0, 5, collector="nvml"),
        (14, 15),
        {"severity": "warning", "collector": "nvml", **JOB},
        "a: no fresh readings of its GPUs from nvml",
    ),
    "GpuNotVerified": (
        lambda fleet: fleet.host().health("unknown"),
        (59, 62),
        {"severity": "warning", "gpu": GPU, **JOB},
        f"a GPU {GPU}: idle, but not verified",
    ),
    "BusyGpuNotVerified": (
        lambda fleet: fleet.host().health("unknown").set("gpu_waiting", 1, gpu=GPU),
        (59, 62),
        {"severity": "info", "gpu": GPU, **JOB},
        f"a GPU {GPU}: too busy to be verified",
    ),
    "HostStillPaused": (
        lambda fleet: fleet.host().pause(5),
        (DAY + 4, DAY + 5),
        {"severity": "info"},
        "a: paused for over a day, so its GPUs are not watched",
    ),
    "ReloadRefused": (
        lambda fleet: fleet.host().set("config_reload_success", 0, 5),
        (14, 15),
        {"severity": "warning", **JOB},
        "a: gpuwatchd refused its new configuration",
    ),
    "StoreFailing": (
        lambda fleet: fleet.host().set("store_success", 0, 5),
        (14, 15),
        {"severity": "warning", **JOB},
        "a: gpuwatchd cannot write to its database",
    ),
    "DrainWithheld": (
        lambda fleet: fleet.host().set("drain_withheld", 0).set("drain_withheld", 1, 5),
        (4, 5),
        {"severity": "critical", **JOB},
        "a: faulty, but left in service because too many nodes are out",
    ),
    "NodeNotUpdated": (
        lambda fleet: fleet.host().set("kubernetes_success", 1).set("kubernetes_success", 0, 5),
        (14, 15),
        {"severity": "warning", **JOB},
        "a: gpuwatchd cannot update its node in Kubernetes",
    ),
    "UpgradeRegression": (
        lambda fleet: regress(fleet.host()),
        (4, 5),
        {"severity": "warning", **IN_LAB, **JOB},
        f"a GPU {GPU} in lab: regressed after a change of stack",
    ),
    "GpuSlowerThanPeers": (
        lambda fleet: (add_peers(fleet), fleet.host().speed(70e12)),
        (59, 60),
        {"severity": "warning", "gpu": GPU, "name": "MI210", **JOB},
        f"a GPU {GPU}: slow, at 70% of the median MI210",
    ),
    "StackDrift": (
        lambda fleet: (add_peers(fleet, 2), fleet.host(torch="2.4.1")),
        (6 * HOUR - 1, 6 * HOUR),
        {
            "severity": "warning",
            "environment": "lab",
            "torch": "2.4.1",
            "runtime": "rocm 6.2",
            "platform": "rocm",
        }
        | JOB,
        "a in lab: torch 2.4.1 with rocm 6.2 is not what most hosts run",
    ),
    "DriverDrift": (
        lambda fleet: (add_peers(fleet, 2), fleet.host(driver="6.3.6")),
        (6 * HOUR - 1, 6 * HOUR),
        {"severity": "warning", "name": "MI210", "driver": "6.3.6", **JOB},
        "a: driver 6.3.6 is not what most hosts with the MI210 run",
    ),
}


@pytest.fixture
def fleet(tmp_path):
    return Scenario(tmp_path)


def test_promtool_accepts_the_configuration_and_the_rules():
    subprocess.run(["promtool", "check", "config", "--lint-fatal", PROMETHEUS / "prometheus.yml"], check=True)


def test_every_alert_has_a_scenario():
    assert {f"Gpuwatchd{name}" for name in (*CONDITIONS, *OTHERS)} == set(ALERTS)


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_first_ever_condition_fires_at_once_and_resolves(fleet, name):
    cause, severity, blame, alert_severity = CONDITIONS[name]
    fleet.host().condition(cause, severity, blame, 5, 10, environment="lab")
    fleet.host("paused").pause().condition(cause, severity, blame, environment="lab")
    labels = {"instance": "a", "cause": cause, "severity": alert_severity, **IN_LAB, **JOB}
    fleet.expect(4)
    fleet.expect(5, (name, "a"))
    fleet.expect_text(
        5, f"Gpuwatchd{name}", labels, f"a GPU {GPU} in lab: {cause}", f"docs/runbook.md#{cause}"
    )
    fleet.expect(14)
    fleet.run()


@pytest.mark.parametrize("name", OTHERS)
def test_an_alert_waits_its_time_and_then_names_its_place(fleet, name):
    arrange, (early, due), labels, summary = OTHERS[name]
    arrange(fleet)
    cause = labels.get("cause")
    runbook = f"docs/runbook.md#{cause}" if cause else f"docs/alerts.md#gpuwatchd{name.lower()}"
    fleet.expect_only_ever(early)
    fleet.expect(due, (name, "a"))
    fleet.expect_text(due, f"Gpuwatchd{name}", {"instance": "a", **labels}, summary, runbook)
    fleet.run()


@pytest.mark.parametrize("gpu", [GPU, ""], ids=["gpu", "host"])
def test_every_warning_or_critical_condition_raises_one_alert_of_its_severity(fleet, gpu):
    host = fleet.host()
    causes = [*(set(catalogue()) - {"selftest"}), "a_sites_own_cause"]
    kinds = [("critical", "hardware"), ("critical", "driver")]
    kinds += [("warning", blame) for blame in ("hardware", "driver", "stack", "host", "undetermined")]
    rows = [(cause, severity, blame) for cause, (severity, blame) in itertools.product(causes, kinds)]
    for cause, severity, blame in rows:
        host.condition(cause, severity, blame, gpu=gpu, environment=blame)
    fleet.expect_any_name(5, *rows, by=("cause", "severity", "environment"))
    fleet.run()


def test_a_condition_of_the_host_names_no_gpu(fleet):
    fleet.host().condition("disk_full", "warning", "host", gpu="")
    labels = {"instance": "a", "cause": "disk_full", "severity": "warning", **JOB}
    fleet.expect(5, ("GpuDegraded", "a"))
    fleet.expect_text(5, "GpuwatchdGpuDegraded", labels, "a: disk_full", "docs/runbook.md#disk_full")
    fleet.run()


def test_notices_and_users_bugs_raise_nothing(fleet):
    host = fleet.host()
    for cause, entry in catalogue().items():
        if not cause.startswith(("amdgpu_ids", "selftest")):
            host.condition(cause, "notice", entry.blame)
        host.set(
            "failures_total", lambda minute: minute, 12, gpu=GPU, cause=cause, blame=entry.blame, source="job"
        )
    fault = {"gpu": GPU, "cause": "illegal_memory_access", "blame": "undetermined", "source": "kernel"}
    fleet.host("b").set("failures_total", lambda minute: minute, 12, **fault)
    fleet.expect_only_ever(2 * HOUR)
    fleet.run()


def test_an_advisory_environment_pages_no_one_and_verifies_no_gpu(fleet):
    add_peers(fleet)
    alices = {"gpu": GPU, "environment": "alice"}
    for name in ("a", "stale"):
        host = fleet.host(name).set("environment_advisory", 1, environment="alice")
        host.set("environment_info", 1, environment="alice", torch=f"2.{len(name)}.0", runtime="rocm 6.2")
        host.set("comparison_verdict", 1, 5, verdict="regressed", **alices)
        host.set("probe_last_success_timestamp_seconds", lambda minute: 60 * minute, probe="gemm", **alices)
        host.condition("amdgpu_ids_missing", "notice", "stack", environment="alice")
        host.speed(10e12, environment="alice")
    host.passed(-7 * 3600)
    fleet.expect_only_ever(7 * HOUR, ("GpuNotVerified", "stale"))
    fleet.run()


def test_a_sharpened_blame_and_a_restart_leave_one_unbroken_alert(fleet):
    host = fleet.host().condition("hsa_exception", "warning", "undetermined", 5, 8)
    host.condition("hsa_exception", "warning", "stack", 8).go_down(15, 17)
    for minute in range(5, 25):
        fleet.expect(minute, ("HsaException", "a"))
    fleet.expect_only_ever(25, ("HsaException", "a"))
    fleet.run()


def test_a_silent_host_resolves_nothing_until_it_is_back_or_retired(fleet):
    fleet.host("back").condition("gpu_lost", "critical", "hardware", 5, 30).go_down(10, 60)
    fleet.host("retired").condition("gpu_lost", "critical", "hardware").go_down(10).retire(60)
    fleet.expect(59, *itertools.product(("GpuMissing", "Down"), ("back", "retired")))
    fleet.expect(64)
    fleet.run()


def test_a_busy_gpu_pages_no_one_but_its_faults_do(fleet):
    for sign in ("gpu_waiting", "gpu_paused", "gpu_processes"):
        fleet.host(sign).set(sign, 1, gpu=GPU).passed(-30 * 86400)
    fleet.host("in_a_job").set("gpu_paused", 1, gpu=GPU).condition(
        "ecc_uncorrectable", "critical", "hardware"
    )
    busy = [("BusyGpuNotVerified", sign, "info") for sign in ("gpu_waiting", "gpu_paused", "gpu_processes")]
    fleet.expect_only_ever(
        2 * HOUR, *busy, ("EccUncorrectable", "in_a_job", "critical"), by=("instance", "severity")
    )
    fleet.run()


def test_an_old_verdict_counts_sooner_for_a_gpu_that_is_awake(fleet):
    fleet.host("recent").passed(-4 * 3600)
    fleet.host("old").passed(-7 * 3600)
    fleet.host("asleep").passed(-25 * 3600).set("gpu_memory_total_bytes", None, gpu=GPU)
    fleet.host("asleep_for_days").passed(-3 * 86400).set("gpu_memory_total_bytes", None, gpu=GPU)
    fleet.host("degraded").passed(-3 * 86400).health("degraded")
    fleet.host("job_just_ended").passed(-3 * 86400).set("gpu_waiting", 1, 0, 50, gpu=GPU)
    fleet.expect_only_ever(100, ("GpuNotVerified", "old"), ("GpuNotVerified", "asleep_for_days"))
    fleet.run()


def test_maintenance_with_a_long_reboot_pages_no_one(fleet):
    add_peers(fleet)
    host = fleet.host().speed(10e12).pause(2, 200).go_down(20, 180).health("unknown", 200, 203)
    host.condition("gpu_lost", "critical", "hardware", 3, 201).set("store_success", 0, 3, 200)
    regress(host).set("comparison_accepted", 1, 201, **IN_LAB).set("failures_total", 1, 200, **RESET)
    fleet.expect_only_ever(240)
    fleet.run()


def test_what_a_pause_did_not_mend_fires_after_it(fleet):
    fleet.host().pause(0, 20).condition("gpu_lost", "critical", "hardware").condition(
        "selftest", "warning", "host", 5, 10
    )
    fleet.expect(7, ("TestAlert", "a"))
    fleet.expect(22)
    fleet.expect(26, ("GpuMissing", "a"))
    fleet.run()


def test_a_paused_host_is_missed_after_a_day(fleet):
    fleet.host().pause(2).go_down(10)
    fleet.expect_only_ever(DAY)
    fleet.expect(DAY + 20, ("Down", "a"), ("HostStillPaused", "a"))
    fleet.run()


def test_every_way_of_going_silent_is_noticed_under_any_job_name(fleet):
    fleet.host("never_seen").go_down(0)
    fleet.host("frozen").set("state_timestamp_seconds", 600, 10)
    fleet.host("old_textfile", job="node").set("state_timestamp_seconds", 600, 10)
    fleet.host("removed_textfile", job="node").vanish(10)
    fleet.host("node_down", job="node").go_down(10)
    silent = ("never_seen", "frozen", "old_textfile", "removed_textfile", "node_down")
    fleet.host("rebooted").go_down(10, 15)
    fleet.host("wrong_clock").set("state_timestamp_seconds", lambda minute: 60 * minute - 7200)
    fleet.host("has_no_gpuwatchd", job="node").go_down(0)
    fleet.host("fine_textfile", job="node")
    fleet.expect(3 * HOUR, *(("Down", instance) for instance in silent))
    fleet.expect_only_ever(3 * HOUR, *(("Down", instance) for instance in silent))
    fleet.run()


def test_stale_telemetry_is_a_stuck_loop_or_a_collector_that_matters(fleet):
    fleet.host("stuck").set("collector_success", None, 5, collector="sampler")
    fleet.host("optional").set("collector_success", 0, collector="pyrsmi")
    fleet.host("brief").set("collector_success", 0, 5, 12, collector="sampler")
    fleet.expect_only_ever(30, ("TelemetryStale", "stuck"))
    fleet.run()


def test_a_reset_is_told_once_and_only_if_it_is_new(fleet):
    fleet.host("second").set("failures_total", 1, **RESET).set("failures_total", 2, 30, **RESET)
    fleet.host("long_ago").set("failures_total", 3, **RESET).go_down(20, 24)
    fleet.host("seen").set("failures_total", 1, 30, **RESET).condition(
        "gpu_hang", "warning", "driver", 30, 31
    )
    fleet.expect_only_ever(29)
    fleet.expect_only_ever(HOUR, ("GpuRecovered", "second"), ("GpuDegraded", "seen"))
    fleet.expect(HOUR)
    fleet.run()


def test_only_an_unaccepted_regression_fires(fleet):
    regress(fleet.host()).set("comparison_accepted", 0, 5, **IN_LAB).set(
        "comparison_accepted", 1, 20, **IN_LAB
    )
    for verdict in ("same", "improved", "inconclusive"):
        host = fleet.host(verdict).set("comparison_verdict", 1, verdict=verdict, **IN_LAB)
        host.set("comparison_verdict", 0, verdict="regressed", **IN_LAB)
    fleet.expect(19, ("UpgradeRegression", "a"))
    fleet.expect(20)
    fleet.run()


def test_speed_is_compared_like_with_like(fleet):
    add_peers(fleet, 8)
    for number in range(5):
        fleet.host(f"other_cpu{number}").speed(1e12 * (1 + number), shape="256x256x256")
    fleet.host("within_the_spread").speed(88e12)
    fleet.host("other_card", name="MI100").speed(50e12)
    fleet.host("other_torch", torch="2.4.1").speed(50e12)
    fleet.host("other_shape").speed(50e12, shape="16x4x1024x128")
    fleet.host("other_case").speed(50e12, case="throughput-fp32")
    fleet.host("partition").speed(10e12, gpu=f"{GPU}-p1").set("gpu_info", 1, gpu=f"{GPU}-p1", name="MI210")
    for instance, compared in (("not_measured_again", -900), ("measured_again", -300)):
        host = fleet.host(instance).speed(50e12).set("stack_change_timestamp_seconds", -600, **IN_LAB)
        host.set("baseline_timestamp_seconds", -9000, **IN_LAB).set(
            "comparison_timestamp_seconds", compared, **IN_LAB
        )
    fleet.expect_only_ever(2 * HOUR, ("GpuSlowerThanPeers", "measured_again"))
    fleet.run()


def test_four_gpus_are_too_few_to_compare_however_many_environments_they_have(fleet):
    add_peers(fleet, 3)
    host = fleet.host().speed(50e12).speed(50e12, environment="copy")
    host.set("environment_info", 1, environment="copy", torch="2.6.0", runtime="rocm 6.2")
    fleet.expect_only_ever(2 * HOUR)
    fleet.run()


def test_two_info_series_for_one_gpu_break_no_rule(fleet):
    add_peers(fleet)
    host = fleet.host().speed(50e12).set("gpu_info", 1, 30, 32, gpu=GPU, name="MI210", driver="6.10.5")
    host.set("environment_info", 1, 30, 32, environment="lab", torch="2.6.0", runtime="rocm 6.3")
    fleet.expect(61, ("GpuSlowerThanPeers", "a"))
    fleet.run()


def test_vendors_may_differ_and_a_reboot_does_not_hide_drift(fleet):
    add_peers(fleet, 2)
    fleet.host("nvidia", name="A100", driver="550.54.15", torch="2.7.0", runtime="cuda 12.4")
    fleet.host(torch="2.4.1", driver="6.3.6").go_down(100, 104)
    fleet.expect_only_ever(6 * HOUR, ("StackDrift", "a"), ("DriverDrift", "a"))
    fleet.run()
