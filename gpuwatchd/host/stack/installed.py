"""The releases that are installed on the host, as a snapshot records them."""

import hashlib
import re

from gpuwatchd.host.attributes import label, parse_pairs
from gpuwatchd.host.stack.paths import host_link_target, read_host_text
from gpuwatchd.worker.inspection.ids_table import USUAL_TABLES

_SHORT_BYTES = 1 << 14


def read_installed(sysroot: str, *, amd: bool) -> dict[str, str]:
    def text(path: str) -> str:
        return read_host_text(sysroot, path, _SHORT_BYTES)

    cpu = re.search(r"^model name\s*:(.*)", text("/proc/cpuinfo"), re.M)
    toolkit = re.search(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"([^"]+)', text("/usr/local/cuda/version.json"))
    found = {
        # Without the point release, which moves with updates that have nothing to do with GPUs.
        "os": " ".join(
            parse_pairs(text("/etc/os-release"), "=").get(key, "").strip("\"'")
            for key in ("NAME", "VERSION_ID")
        ),
        "cpu": cpu and cpu[1],
        "rocm": text("/opt/rocm/.info/version").partition("\n")[0] or host_link_target(sysroot, "/opt/rocm"),
        "cuda_toolkit": toolkit and toolkit[1],
        "amdgpu.ids": _describe_tables(sysroot) if amd else None,
    }
    return {key: shown for key, value in found.items() if (shown := label(value))}


def _describe_tables(sysroot: str) -> str:
    tables = ((path, read_host_text(sysroot, path)) for path in USUAL_TABLES)
    described = [f"{path} ({hashlib.sha256(text.encode()).hexdigest()[:8]})" for path, text in tables if text]
    return ", ".join(described) or "missing"
