"""The releases that are installed on the host, as a snapshot records them."""

import hashlib
import re
from collections.abc import Collection

from gpuwatchd.host.attributes import label, parse_pairs
from gpuwatchd.host.paths import SHORT_FILE_BYTES, read_host_text
from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.worker.stack.ids_table import USUAL_TABLES


def read_installed(sysroot: str, managed_vendors: Collection[str]) -> dict[str, str]:
    """`managed_vendors` are those that have a managed GPU on this machine."""

    def text(path: str) -> str:
        return read_host_text(sysroot, path, SHORT_FILE_BYTES)

    cpu = re.search(r"^model name\s*:(.*)", text("/proc/cpuinfo"), re.M)
    found: dict[str, str | None] = {
        # Without the point release, which moves with updates that have nothing to do with GPUs.
        "os": " ".join(
            parse_pairs(text("/etc/os-release"), "=").get(key, "").strip("\"'")
            for key in ("NAME", "VERSION_ID")
        ),
        "cpu": cpu[1] if cpu else None,
    }
    for vendor in all_vendors():
        found |= vendor.installed_releases(sysroot)
    if "amd" in managed_vendors:
        found["amdgpu.ids"] = _describe_tables(sysroot)
    return {key: shown for key, value in found.items() if (shown := label(value))}


def _describe_tables(sysroot: str) -> str:
    tables = ((path, read_host_text(sysroot, path)) for path in USUAL_TABLES)
    described = [f"{path} ({hashlib.sha256(text.encode()).hexdigest()[:8]})" for path, text in tables if text]
    return ", ".join(described) or "missing"
