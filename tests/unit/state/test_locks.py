import contextlib
import errno
import fcntl
import os
import socket
import stat
import subprocess
from unittest import mock

import pytest

from gpuwatchd.machines.daemon_socket import has_daemon
from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.folder import open_state_file, prepare_state_folder
from gpuwatchd.state.storage.folder_marks import FolderMarks
from gpuwatchd.state.storage.locks import daemon_lock, driver_lock, gpu_lock, inspection_lock
from gpuwatchd.state.storage.release import wait_until_released
from gpuwatchd.state.storage.status_socket import status_listener

FULL = OSError(errno.ENOSPC, "No space left on device")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def acquire_and_lose_file(lock, folder, trouble, *, shared):
    is_full = trouble == "never created"
    refusal = mock.patch("gpuwatchd.state.storage.locks.open_lock_file", side_effect=FULL)
    with refusal if is_full else contextlib.nullcontext():
        assert lock.try_acquire(shared=shared)
    for path in list(folder.iterdir()):
        path.unlink()
        if trouble == "replaced":
            path.touch()


@pytest.mark.parametrize("mode", [0o711, 0o755])
@pytest.mark.parametrize("trouble", ["deleted", "replaced", "never created"])
@pytest.mark.parametrize(
    ("make", "shared", "gpus"),
    [
        (driver_lock, True, None),
        (inspection_lock, True, None),
        (lambda folder: gpu_lock(folder, "cpu"), False, None),
        (lambda folder: gpu_lock(folder, "cpu"), False, ["cpu"]),
    ],
)
def test_a_pause_waits_for_a_lock_whose_file_is_gone(tmp_path, mode, trouble, make, shared, gpus):
    tmp_path.chmod(mode)
    lock = make(tmp_path)
    acquire_and_lose_file(lock, tmp_path, trouble, shared=shared)
    with pytest.raises(UsageError, match="has not let go"):
        wait_until_released(tmp_path, gpus, driver=True, timeout=0)
    lock.release()
    wait_until_released(tmp_path, gpus, driver=True, timeout=0)


@pytest.mark.parametrize("trouble", ["deleted", "never created"])
def test_a_second_daemon_is_refused_without_the_file(tmp_path, trouble):
    first, second = daemon_lock(tmp_path), daemon_lock(tmp_path)
    acquire_and_lose_file(first, tmp_path, trouble, shared=False)
    assert not second.try_acquire()
    first.release()
    assert second.try_acquire()
    second.release()


def test_a_new_folder_and_its_files_are_closed_to_others_and_an_old_lock_becomes_so(tmp_path):
    prepare_state_folder(folder := tmp_path / "state")
    os.close(open_state_file(folder / "state.db"))
    (folder / "daemon.lock").touch(0o640)
    lock = daemon_lock(folder)
    assert lock.try_acquire()
    lock.release()
    assert [mode_of(path) & 0o066 for path in (folder, *folder.iterdir())] == [0, 0, 0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_who_can_read_the_folder_keeps_nobody_waiting(tmp_path):
    tmp_path.chmod(0o755)
    marks = FolderMarks(tmp_path)
    for name in ("daemon.lock", "driver.lock", "any GPU"):
        marks.add(name)
    descriptor = marks._descriptor
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["cat"], pass_fds=[descriptor], user=65534, cwd="/", **pipes) as holder:
        os.close(descriptor)
        holder.stdin.write(b"\n")
        holder.stdout.readline()
        lock = daemon_lock(tmp_path)
        assert lock.try_acquire()
        lock.release()
        wait_until_released(tmp_path, None, driver=True, timeout=0)


def test_on_a_full_disk_nobody_can_take_the_status_sockets_address_first(tmp_path):
    details = tmp_path.stat()
    with socket.socket(socket.AF_UNIX) as earlier, contextlib.ExitStack() as daemon:
        earlier.bind(f"\0gpuwatchd-status-{details.st_dev}-{details.st_ino}")
        assert not has_daemon(tmp_path)
        with mock.patch("gpuwatchd.state.storage.status_socket.status_socket_path", side_effect=FULL):
            daemon.enter_context(status_listener(tmp_path))
        assert has_daemon(tmp_path)
