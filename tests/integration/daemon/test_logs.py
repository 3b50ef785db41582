"""Following the kernel's log and job logs."""

import signal

import pytest

from tests.support.lab import causes, eventually, finding, healths

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scripted")]

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def xid(gpu, code, text="pid=4242, name=python, Ch 00000008"):
    return f"NVRM: Xid (PCI:{gpu.id.removesuffix('.0')}): {code}, {text}"


def amdgpu(card, text):
    return f"amdgpu {card.id}: amdgpu: {text}"


def kernel_failures(daemon, **labels):
    return daemon.total("failures_total", source="kernel", **labels)


def test_a_users_fault_is_counted_changes_no_health_and_brings_a_probe(lab):
    other, gpu = lab.add_nvidia(), lab.add_nvidia()
    daemon = lab.daemon()
    daemon.until_health("healthy")
    lab.log_kernel(*(xid(gpu, code) for code in (13, 31, 43, 45)))
    eventually(lambda: daemon.total("probe_runs_total", gpu=gpu.id, outcome="pass") == 2)
    assert daemon.total("probe_runs_total", gpu=other.id, outcome="pass") == 1
    assert (kernel_failures(daemon, gpu=gpu.id), daemon.status()["health"]) == (4, "healthy")


def test_a_workers_own_fault_brings_no_further_probe(lab):
    gpu = lab.add_nvidia()
    struck = lab.python.plant("cross_entropy", "hang", times=1)
    daemon = lab.daemon()
    eventually(struck)
    lab.log_kernel(xid(gpu, 31))
    eventually(lambda: kernel_failures(daemon))
    max(lab.workers(), key=lambda process: process.pid).kill()
    daemon.until_health("healthy")
    daemon.after_readings(25)
    assert daemon.total("probe_runs_total", probe="cross_entropy") == 1


def test_old_events_are_history_and_new_ones_survive_a_kill_exactly_once(lab):
    good, bad = lab.add_nvidia(), lab.add_nvidia()
    lab.log_kernel(xid(good, 79, "GPU has fallen off the bus."))
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert [event["cause"] for event in lab.json("events", "--gpu", good.id)["events"]] == ["gpu_lost"]

    lab.log_kernel(xid(good, 79, "written by a user"), priority=11)
    lab.log_kernel(xid(bad, 48, "An uncorrectable double bit error"))
    assert healths(daemon.until_health("failed")) == {good.id: "healthy", bad.id: "failed"}
    daemon.stop(signal.SIGKILL)
    lab.log_kernel(xid(bad, 31), skip=5)
    daemon = lab.daemon()
    eventually(lambda: kernel_failures(daemon, cause="illegal_memory_access"))
    assert (kernel_failures(daemon), daemon.total("kernel_records_lost_total")) == (2, 5)
    assert causes(daemon.status()) == {"ecc_uncorrectable"}
    assert len(lab.json("events", "--cause", "ecc_uncorrectable", "--since", "1h")["events"]) == 2
    assert lab.json("events", "--until", "2001-01-01")["events"] == []


def test_a_storm_is_counted_whole_and_stored_as_one_event(lab):
    gpu = lab.add_nvidia(processes=[(4242, 1)])
    daemon = lab.daemon()
    daemon.until(lambda status: status["gpus"] and status["gpus"][0]["waiting"])
    lab.log_kernel(*[xid(gpu, 31)] * 30_000)
    eventually(lambda: kernel_failures(daemon) == 30_000)
    assert len(lab.json("events", "--cause", "illegal_memory_access")["events"]) <= 2


def test_a_reset_drains_only_if_it_fails(lab):
    card = lab.add_amd()
    assert lab.check("--no-probes")["exit"] == 0
    lab.log_kernel(amdgpu(card, "ring comp_1.0.0 timeout, signaled seq=7"), amdgpu(card, "GPU reset begin!"))
    assert finding(lab.check("--no-probes"), "gpu_hang")["escalates_at"] is not None
    lab.log_kernel(amdgpu(card, "GPU reset(1) succeeded!"))
    status = lab.check("--no-probes")
    assert (status["exit"], finding(status, "gpu_hang")["escalates_at"]) == (1, None)
    assert lab.check()["exit"] == 0
    lab.log_kernel(amdgpu(card, "GPU reset begin!"), amdgpu(card, "GPU reset(2) failed"))
    assert lab.check("--no-probes")["exit"] == 2


def test_nvml_stands_in_for_a_closed_log_and_nothing_counts_twice(lab):
    gpu = lab.add_nvidia(processes=[(4242, 1)])
    assert lab.check("--no-probes")["exit"] == 0
    log = lab.root.path / "dev/kmsg"
    log.unlink()
    daemon = lab.daemon()
    daemon.until(lambda status: "kernel_log_unreadable" in causes(status, "notice"))
    gpu.raise_xid(31)
    eventually(lambda: kernel_failures(daemon) == 1)

    lab.log_kernel(xid(gpu, 31))
    daemon.until(lambda status: "kernel_log_unreadable" not in causes(status, "notice"))
    gpu.raise_xid(43)
    lab.log_kernel(xid(gpu, 43))
    eventually(lambda: kernel_failures(daemon, cause="launch_failure"))
    daemon.after_readings()
    assert kernel_failures(daemon) == 2


def test_job_logs_are_counted_through_rotation_and_never_change_health(lab):
    gpu = lab.add_nvidia()
    log = lab.folder / "slurm-1.out"
    log.write_text("old news: " + OUT_OF_MEMORY)
    lab.configure("logs", jobs=["slurm-*.out"])
    daemon = lab.daemon()
    daemon.until_health("healthy")

    with log.open("a") as still_open:
        log.rename(lab.folder / "rotated")
        still_open.write(OUT_OF_MEMORY)
    log.write_text(xid(gpu, 79, "GPU has fallen off the bus.\n"))
    eventually(lambda: daemon.total("failures_total", source="job") == 2)
    assert daemon.total("failures_total", source="job", cause="gpu_lost", gpu="") == 1
    assert (daemon.status()["health"], causes(daemon.status())) == ("healthy", set())

    daemon.stop()
    log.write_text("emptied in place, and longer than it was before. " * 3 + OUT_OF_MEMORY)
    daemon = lab.daemon()
    eventually(lambda: daemon.total("failures_total", source="job", cause="out_of_memory") == 2)
    assert daemon.total("failures_total", source="job") == 3
