"""deploy/slurm under a real Slurm, beside the real daemon on made-up GPUs."""

import signal
from pathlib import Path

import pytest

from gpuwatchd.host.jobs import slurm_job_exists
from tests.e2e.slurm_cluster import Cluster
from tests.support.lab import causes, eventually, healths
from tests.support.slurm_hooks import Hooks


@pytest.fixture
def slurm(lab):
    lab.configure("probes", full=False)
    lab.configure("isolate", automatic=False)
    clusters = []

    def start(*device_names, health_checks=False, **settings):
        hooks = Hooks(lab, **settings)
        clusters.append(Cluster(lab.folder / "slurm", hooks, device_names, health_checks=health_checks))
        clusters[0].start()
        return clusters[0], hooks

    yield start
    for cluster in clusters:
        cluster.stop()


def held(daemon):
    return {(hold["name"], hold["gpu"]) for hold in daemon.after_readings(2)["holds"]}


def test_slurm_drains_a_failed_node_and_resumes_it_once_a_round_has_passed(lab, slurm):
    gpu = lab.add_nvidia()
    daemon = lab.daemon()
    daemon.until_health("healthy")
    cluster, _ = slurm("nvidia0", health_checks=True)

    lab.log_kernel(f"NVRM: Xid (PCI:{gpu.id[:-2]}): 79, pid=1, name=$(reboot), GPU has fallen off the bus.")
    assert cluster.until("IDLE+DRAIN") == f"gpuwatchd: gpu_lost on {gpu.id}"

    daemon.stop()
    lab.reboot()
    lab.daemon()
    assert cluster.until("IDLE") is None
    cluster.end_job(cluster.start_job("--gres=gpu:1"))


def test_the_health_check_leaves_alone_what_is_not_its_own(lab, slurm):
    gpu = lab.add_nvidia()
    cluster, hooks = slurm("nvidia0")
    ours = f"gpuwatchd: gpu_lost on {gpu.id}"

    def after_check():
        hooks.run("health-check")
        return cluster.node()

    def why():
        lab.variables["SLURM_CONF"] = str(cluster.folder / "slurm.conf")
        return lab.json("slurm", "health-check", "--node=n1", "--dry-run")["reason"]

    assert "no daemon is running" in hooks.run("health-check")
    assert cluster.node() == ("IDLE", None)

    daemon = lab.daemon()
    daemon.until_health("healthy")
    lab.log_kernel(f"NVRM: Xid (PCI:{gpu.id[:-2]}): 79, pid=1, name=python, GPU has fallen off the bus.")
    daemon.until_health("failed")
    cluster.update("state=drain", "reason=new disk")
    assert after_check() == ("IDLE+DRAIN", "new disk")
    cluster.update("state=resume")
    cluster.until("IDLE")
    assert after_check() == ("IDLE+DRAIN", ours)

    daemon.stop()
    assert after_check() == ("IDLE+DRAIN", ours)
    lab.reboot()
    lab.daemon().until_health("healthy")
    assert "a round has passed" in why()
    hooks.configure(RESUME="no")
    assert after_check() == ("IDLE+DRAIN", ours)
    hooks.configure(RESUME="yes")
    cluster.update("state=down", f"reason={ours}")
    assert after_check() == ("DOWN+DRAIN", ours)
    assert "it is also DOWN" in why()
    cluster.update("state=resume")
    for reason in (f"{ours}, to be replaced", f"{ours}\nto be replaced"):
        cluster.update("state=drain", f"reason={reason}")
        assert after_check()[0].startswith("IDLE+DRAIN")
        assert "someone else's reason" in why()


def test_jobs_hold_their_own_gpus_and_run_whatever_is_wrong_with_gpuwatchd(lab, slurm):
    first, second = lab.add_amd(), lab.add_amd()
    daemon = lab.daemon()
    daemon.until_health("healthy")
    cluster, hooks = slurm(first.render_node, second.render_node)

    on_cpu = cluster.start_job()
    assert held(daemon) == set()
    whole = cluster.start_job("--gres=gpu:1")
    assert held(daemon) == {(f"job-{whole}", first.id)}
    shard = cluster.start_job("--gres=shard:1")
    assert held(daemon) == {(f"job-{whole}", first.id), (f"job-{shard}", second.id)}
    # What keeps a hold after its first minute, and ends one whose epilog never ran.
    assert slurm_job_exists(Path("/"), whole)
    cluster.end_job(whole)
    eventually(lambda: not slurm_job_exists(Path("/"), whole), "its step daemon to end")
    assert held(daemon) == {(f"job-{shard}", second.id)}
    cluster.end_job(shard)
    cluster.end_job(on_cpu)
    assert held(daemon) == set()

    daemon.process.send_signal(signal.SIGSTOP)
    cluster.end_job(cluster.start_job("--gres=gpu:2"))
    daemon.process.send_signal(signal.SIGCONT)
    lab.config.write_text("not TOML")
    cluster.end_job(cluster.start_job("--gres=gpu:2"))
    hooks.configure(GPUWATCHD="/missing")
    cluster.end_job(cluster.start_job("--gres=gpu:2"))
    assert cluster.until("IDLE") is None


def test_the_epilog_gets_a_busy_gpu_verified_and_never_blames_it_for_the_deadline(lab, slurm):
    gpu = lab.add_nvidia()
    lab.configure("probes", timeout="10m")
    imports = lab.python.plant("import", "say")
    cluster, hooks = slurm("nvidia0", VERIFY_AFTER="1s", VERIFY_SECONDS=120)

    def after_a_job_that_made_it_miss_a_round():
        job, before = cluster.start_job("--gres=gpu:1"), imports()
        daemon = lab.daemon()
        eventually(lambda: imports() > before and not lab.workers(), "the daemon's first round")
        missed = daemon.after_readings()["gpus"][0]
        assert f"job-{job}" in missed["waiting"]
        cluster.end_job(job)
        assert lab.workers() == []
        status = daemon.after_readings(2)
        assert daemon.total("failures_total") == 0
        daemon.stop()
        lab.run("resume", "--name", f"after-job-{job}")
        return missed["health"], healths(status)[gpu.id], causes(status)

    assert after_a_job_that_made_it_miss_a_round() == ("unknown", "healthy", set())

    struck = lab.python.plant("nll_loss_forward", "hang_deaf")
    hooks.configure(VERIFY_SECONDS=30)
    assert after_a_job_that_made_it_miss_a_round() == ("healthy", "healthy", set())
    assert struck()
    assert cluster.node() == ("IDLE", None)


def test_the_epilog_drains_before_the_next_job_when_its_round_fails(lab, slurm):
    bad, _ = lab.add_nvidia(), lab.add_nvidia()
    cluster, _ = slurm("nvidia0", VERIFY_AFTER="1s", VERIFY_SECONDS=120, WHOLE_NODE="yes")
    job = cluster.start_job()
    lab.python.plant("nll_loss_forward", "scale", by=1.5, gpu=bad.uuid)
    daemon = lab.daemon()
    daemon.until(lambda status: status["environments"][0]["torch"] and not lab.workers())

    cluster.end_job(job)
    assert cluster.node() == ("IDLE+DRAIN", f"gpuwatchd: silent_corruption on {bad.id}")
