"""The version of a GPU driver that is loaded, and of the one that the next boot would load."""

import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gpuwatchd.host.attributes import list_folder
from gpuwatchd.host.paths import host_file, host_link_target, read_host_text
from gpuwatchd.host.vendors import vendor_with_driver
from gpuwatchd.model.stack import KernelModule

_OPENERS: dict[str, Callable[[str, str], Any]] = {".ko": open, ".xz": lzma.open, ".gz": gzip.open}
_VERSION_FIELD = re.compile(rb"\0version=(\d+\.[\w.+~-]{1,60})\0")
_LONGEST_FIELD = 128
_CHUNK_BYTES = 1 << 20
_MAX_CHUNKS = 256


def read_module(sysroot: str, name: str, kernel_release: str | None) -> KernelModule | None:
    """Describe the driver called `name`, or return None if it is not loaded."""
    folder = f"{sysroot}/sys/module/{name}"
    loaded = vendor_with_driver(name).module_version(sysroot)
    if loaded is None and not os.path.isdir(folder):
        return None
    path = _find_file(sysroot, name, kernel_release) if kernel_release else None
    # The kernel's own amdgpu has no version to find.
    if path is None or (loaded is None and f"/{kernel_release}/kernel/" in path):
        return KernelModule(name=name, loaded_version=loaded)
    # Unpacking takes seconds, and Python cannot unpack zstd at all, so DKMS's record goes first.
    packed_by_dkms = not path.endswith(".ko") and f"/{kernel_release}/kernel/" not in path
    recorded = _dkms_version(sysroot, name, kernel_release) if packed_by_dkms else None
    on_disk = recorded or _version_in_file(host_file(sysroot, path))
    return KernelModule(name=name, loaded_version=loaded, disk_version=on_disk, disk_path=path)


def _file_stem(name: str) -> str:
    return re.escape(name) + vendor_with_driver(name).module_suffix


def _find_file(sysroot: str, name: str, release: str) -> str | None:
    file_name = rf"{_file_stem(name)}\.ko(?:\.\w+)?"
    for tree in (f"/lib/modules/{release}", f"/usr/lib/modules/{release}"):
        # depmod lists only the copy that modprobe would choose.
        index = read_host_text(sysroot, f"{tree}/modules.dep")
        if listed := re.search(rf"^((?:[^:\n\0]*/)?{file_name}):", index, re.M):
            return os.path.join(tree, listed[1])
        for folder in () if index else (f"{tree}/updates/dkms", f"{tree}/extra"):
            for entry in list_folder(host_file(sysroot, folder)):
                if re.fullmatch(file_name, entry):
                    return f"{folder}/{entry}"
    return None


def _version_in_file(file: str) -> str | None:
    try:
        details = os.stat(file)
    except OSError:
        return None
    if not os.path.isfile(file) or os.path.splitext(file)[1] not in _OPENERS:
        return None
    return _scan(file, (details.st_ino, details.st_size, details.st_ctime_ns))


@lru_cache(maxsize=8)
def _scan(file: str, identity: tuple[int, ...]) -> str | None:
    """Cached for as long as `identity` stays the same: NVIDIA's module unpacks to about 100 MB."""
    window = b"\0"
    try:
        with _OPENERS[os.path.splitext(file)[1]](file, "rb") as stream:
            for _ in range(_MAX_CHUNKS):
                if not (chunk := stream.read(_CHUNK_BYTES)):
                    break
                window = window[-_LONGEST_FIELD:] + chunk
                if field := _VERSION_FIELD.search(window):
                    return field[1].decode()
    except (OSError, EOFError, lzma.LZMAError, zlib.error):
        return None
    return None


def _dkms_version(sysroot: str, name: str, release: str | None) -> str | None:
    """DKMS links each kernel that it has installed a module for to VERSION/KERNEL/ARCH."""
    for package in list_folder(host_file(sysroot, "/var/lib/dkms")):
        if not re.fullmatch(rf"{_file_stem(name)}(-srv)?", package):
            continue
        folder = f"/var/lib/dkms/{package}"
        for entry in list_folder(host_file(sysroot, folder)):
            if entry.rpartition("-")[0] == f"kernel-{release}":
                version = re.match(r"\d+(\.\d+)+", host_link_target(sysroot, f"{folder}/{entry}") or "")
                return version[0] if version else None
    return None
