"""A full or read-only disk: a small tmpfs in a mount namespace of the test's own."""

import os
import signal
import subprocess

import pytest

from tests.support.faults import DOUBLE_BIT_ERROR, USERS_FAULT, await_passes, kernel_failures, passes
from tests.support.lab import causes, eventually, healths


class Disk:
    def __init__(self, rig, holder):
        self._rig = rig
        rig.wrapper = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        rig.state.mkdir()
        self._run('mount -t tmpfs -o size=8m,nr_inodes=64 state "$0"')

    def fill(self):
        self._run('cat /dev/zero >"$0/filler"; for n in $(seq 64); do touch "$0/filler$n"; done; true')
        return lambda: self._run('rm "$0"/filler*')

    def forbid_writes(self):
        # A file system with open files cannot be remounted, so it is covered by a read-only view of itself.
        # The view is made aside: in place, the daemon could open a file in it before it was read-only.
        self._run('mkdir "$0.view" && mount --bind -o ro "$0" "$0.view" && mount --move "$0.view" "$0"')
        return lambda: self._run('mount -o remount,bind,rw "$0"')

    def _run(self, script):
        subprocess.run(
            [*self._rig.wrapper, "sh", "-c", script, self._rig.state], check=True, capture_output=True
        )


@pytest.fixture
def disk(rig):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", "echo; cat"], **pipes) as holder:
        holder.stdout.readline()
        yield Disk(rig, holder.pid)


def until_saving(daemon, saving):
    eventually(lambda: daemon.total("store_success") == saving, f"store_success to be {saving}")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [Disk.fill, Disk.forbid_writes])
@pytest.mark.parametrize("when", ["mid-run", "after a stop", "after a kill"])
def test_the_daemon_works_on_and_stores_everything_later(rig, disk, trouble, when):
    good, earlier, later = (rig.add_nvidia() for _ in range(3))
    rig.configure("probes", interval="500ms")
    daemon = rig.daemon()
    daemon.until_health("healthy")
    rig.log_xid(earlier, DOUBLE_BIT_ERROR)
    daemon.until_health("failed")
    if when != "mid-run":
        daemon.stop(signal.SIGKILL if when == "after a kill" else signal.SIGTERM)
    mend = trouble(disk)
    if when != "mid-run":
        daemon = rig.daemon()
    until_saving(daemon, 0)

    rig.log_xid(later, DOUBLE_BIT_ERROR)
    rig.log_xid(good, USERS_FAULT, times=5)
    expected = {good.id: "healthy", earlier.id: "failed", later.id: "failed"}
    daemon.until(lambda status: healths(status) == expected)
    await_passes(daemon, 2, gpu=good.id)
    assert "cannot update" in " ".join(rig.json("status")["notes"])
    assert daemon.get("/healthz") == "ok\n"
    assert len(rig.events("raised", "--gpu", earlier.id)) == 1
    assert "another gpuwatchd is running" in rig.run("run").stderr

    mend()
    until_saving(daemon, 1)
    counted = passes(daemon)
    rig.stop_and_find_nothing_left(daemon)
    daemon = rig.daemon()
    daemon.until(lambda status: healths(status) == expected)
    assert (kernel_failures(daemon), passes(daemon) >= counted) == (7, True)
    assert len(rig.events("raised", "--cause", "ecc_uncorrectable")) == 2
    assert "damaged" not in daemon.log + str(daemon.status())


@pytest.mark.parametrize("trouble", [Disk.fill, Disk.forbid_writes])
def test_the_first_start_ever(rig, disk, trouble):
    rig.add_nvidia()
    mend = trouble(disk)
    daemon = rig.daemon()
    daemon.until_health("healthy")
    assert (daemon.total("store_success"), rig.json("status")["health"]) == (0, "healthy")
    assert "another gpuwatchd is running" in rig.run("run").stderr
    refused = rig.run("pause")
    assert (refused.returncode, "cannot update" in refused.stderr) == (3, True)
    mend()
    until_saving(daemon, 1)
    assert rig.run("pause").returncode == 0
    assert (rig.nvml.is_held(), causes(daemon.status())) == (False, set())
