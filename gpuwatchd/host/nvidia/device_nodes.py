"""Creating NVIDIA's device nodes, which its libraries leave to whichever program needs them first."""

import glob
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator

from gpuwatchd.host.attributes import list_folder, parse_int, read_text
from gpuwatchd.host.nvidia.kernel_module import card_information

_CONTROL_MINOR = 255
_UVM_NODES = ("nvidia-uvm", "nvidia-uvm-tools")
_CAPABILITIES = ("mig/config", "mig/monitor", "gpu*/mig/gi*/access", "gpu*/mig/gi*/ci*/access")
_TOOL_SECONDS = 40


def create_nodes(sysroot: str, tool_path: str) -> list[str]:
    """Return what went wrong. `tool_path` is the PATH on which to find NVIDIA's tools."""
    has_helper = shutil.which("nvidia-modprobe", path=tool_path)
    steps = _with_helper(sysroot, tool_path) if has_helper else _without_helper(sysroot, tool_path)
    return [problem for problem in steps if problem]


def _with_helper(sysroot: str, tool_path: str) -> Iterator[str | None]:
    # This loads the module, which the rest is read from.
    yield _call(tool_path, "nvidia-modprobe", "-c", str(_CONTROL_MINOR))
    driver = f"{sysroot}/proc/driver/nvidia"
    if not os.path.isdir(driver):
        return
    yield _call(tool_path, "nvidia-modprobe", "-u", "-c", "0")
    for address in sorted(list_folder(f"{driver}/gpus")):
        minor = parse_int(card_information(sysroot, address).get("Device Minor"))
        if minor is not None:
            yield _call(tool_path, "nvidia-modprobe", "-c", str(minor))
    for pattern in _CAPABILITIES:
        for path in sorted(glob.glob(f"{glob.escape(driver)}/capabilities/{pattern}")):
            yield _call(tool_path, "nvidia-modprobe", "-f", path.removeprefix(sysroot))


def _without_helper(sysroot: str, tool_path: str) -> Iterator[str | None]:
    """Run by root, NVML makes the nodes that it uses itself. Those of unified memory are not among them."""
    yield _call(tool_path, "nvidia-smi", "-L")
    if not os.path.isdir(f"{sysroot}/proc/driver/nvidia"):
        return
    yield _call(tool_path, "modprobe", "nvidia-uvm")
    major = re.search(r"^ *(\d+) nvidia-uvm$", read_text(f"{sysroot}/proc/devices") or "", re.MULTILINE)
    for minor, name in enumerate(_UVM_NODES):
        path = f"{sysroot}/dev/{name}"
        if major and not os.path.lexists(path):
            try:
                os.mknod(path, stat.S_IFCHR, os.makedev(int(major[1]), minor))
                os.chmod(path, 0o666)
            except OSError as error:
                yield f"cannot create {path}: {error.strerror}"


def _call(tool_path: str, program: str, *words: str) -> str | None:
    found, command = shutil.which(program, path=tool_path), " ".join((program, *words))
    if found is None:
        return f"{program} is not installed"
    try:
        done = subprocess.run(
            [found, *words], capture_output=True, errors="replace", timeout=_TOOL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"`{command}` failed: {error}"
    said = " ".join((done.stderr or done.stdout).split())
    return f"`{command}` failed: {said or f'exit status {done.returncode}'}" if done.returncode else None
