"""The readers that a round builds on, where the daemon's tests do not reach."""

from pathlib import Path

from gpuwatchd.host.job_logs import JobLogs, Positions
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.activity import Activity, GpuProcess
from gpuwatchd.model.environment import OpenedDevice, Software
from gpuwatchd.probing import messages
from gpuwatchd.probing.preemption import JobDetector


def test_a_sysroot_without_proc_has_our_boot_id(tmp_path):
    assert boot_id(str(tmp_path)) == Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_job_logs_that_vanish_with_their_folder_do_not_return_as_news(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatchd.host.job_logs._QUIET_SECONDS", 0)
    folder = tmp_path / "logs"
    folder.mkdir()
    (folder / "a.out").write_text("old")
    (folder / "link.out").symlink_to("/etc/passwd")
    logs = JobLogs([f"{folder}/*.out"], Positions())
    seen = list(logs.read())
    folder.rename(tmp_path / "away")
    seen += logs.read()
    (tmp_path / "away").rename(folder)
    with (folder / "a.out").open("a") as log:
        log.write("new")
    seen += logs.read()
    logs.close()
    assert [text for _, text in seen if text] == [b"new"]


def test_inside_a_container_only_what_appears_as_the_worker_opens_the_gpu_is_taken_for_it():
    def arrival(*phases):
        """Each phase lists the PIDs on the GPU: while opening it, and once the worker has exited."""
        listed = []
        preemptor = JobDetector(
            "tag", lambda: None, read_activity=lambda: Activity(processes=tuple(listed)), at_start=Activity()
        )
        preemptor.on_message(messages.Forked(pid=7))
        preemptor.on_message(messages.Facts(Software(executable="", python="", torch="", vendor="nvidia")))
        steps = (messages.Ready(OpenedDevice(name="", identity_confirmed=True)), messages.Exited(0))
        for pids, message in zip(phases, steps, strict=True):
            listed[:] = [GpuProcess(pid=pid, visible=False) for pid in pids]
            preemptor.on_message(message)
            reason = preemptor.interruption()
        return reason

    assert arrival([900], [900]) is None
    assert arrival([900], [900, 901]) == arrival([], [901]) == "a job arrived: process 901"
    assert arrival([900], [900, 7]) == "a job arrived: process 900"
