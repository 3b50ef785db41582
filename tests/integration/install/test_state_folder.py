import contextlib
import os
import stat

import pytest

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.machines.files import state_subfolder, write_atomically
from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.locks import gpu_lock


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    file = tmp_path / "file"
    write_atomically(file, b"first", replace=False)
    with pytest.raises(FileExistsError):
        write_atomically(file, b"second", replace=False)
    assert file.read_bytes() == b"first"
    write_atomically(file, b"third", replace=True)
    assert (file.read_bytes(), os.listdir(tmp_path)) == (b"third", ["file"])


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "folder", b"data", replace=True)
    assert os.listdir(tmp_path) == ["folder"]


def test_all_that_root_creates_is_the_owners(services_folder):
    lock = gpu_lock(services_folder, "cpu")
    assert lock.try_acquire()
    lock.release()
    write_atomically(state_subfolder(services_folder, "snapshots") / "a.json", b"{}", replace=False)
    with contextlib.closing(Store(services_folder, HistorySettings())):
        found = {path.name: path.stat() for path in services_folder.rglob("*")}
    assert {details.st_uid for details in found.values()} == {65534}
    private = dict.fromkeys(("state.db", "state.db-wal", "state.db-shm"), 0o640)
    private |= dict.fromkeys(("state.lock", "gpu-cpu.lock"), 0o600)
    modes = {name: stat.S_IMODE(details.st_mode) for name, details in found.items()}
    assert modes == private | {"snapshots": 0o755, "a.json": 0o644}


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_root_takes_no_lock_through_a_link(services_folder, tmp_path, link):
    (tmp_path / "other").touch()
    link(tmp_path / "other", services_folder / "gpu-cpu.lock")
    with pytest.raises(UsageError, match="link"):
        gpu_lock(services_folder, "cpu").try_acquire()


def test_root_writes_through_no_linked_folder_or_file(services_folder, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    (services_folder / "snapshots").symlink_to(other)
    (services_folder / "file").symlink_to(other / "file")
    with pytest.raises(NotADirectoryError):
        state_subfolder(services_folder, "snapshots")
    with pytest.raises(NotADirectoryError):
        write_atomically(services_folder / "snapshots/a.json", b"{}", replace=True)
    write_atomically(services_folder / "file", b"{}", replace=True)
    assert (os.listdir(other), other.stat().st_uid) == ([], 0)


@pytest.mark.parametrize("name", ["state.db", "state.db-wal", "state.db-shm", "state.lock"])
def test_root_writes_no_database_through_a_link(services_folder, tmp_path, name):
    other = tmp_path / "other"
    other.touch()
    (services_folder / name).symlink_to(other)
    with contextlib.suppress(UsageError):
        Store(services_folder, HistorySettings()).close()
    assert (other.read_bytes(), other.stat().st_uid) == (b"", 0)
    assert sorted(os.listdir(tmp_path)) == ["other", "state"]
