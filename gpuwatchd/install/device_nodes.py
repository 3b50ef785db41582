"""Creating NVIDIA's device nodes, which its libraries leave to whichever program needs them first."""

import glob
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator

from gpuwatchd.host.attributes import list_folder, parse_int, read_pairs, read_text
from gpuwatchd.host.pci import BusScanner
from gpuwatchd.install.system import TOOL_PATH

_CONTROL_MINOR = 255
_UVM_NODES = ("nvidia-uvm", "nvidia-uvm-tools")
_CAPABILITIES = ("mig/config", "mig/monitor", "gpu*/mig/gi*/access", "gpu*/mig/gi*/ci*/access")
_TOOL_SECONDS = 40


def create_device_nodes(sysroot: str) -> list[str]:
    """Return what went wrong. Does nothing unless a card is, or could be, the nvidia driver's."""
    cards = BusScanner(sysroot).scan().gpus
    if not any(c.vendor == "nvidia" and c.driver in (None, "nvidia") and not c.for_guests for c in cards):
        return []
    steps = _with_helper(sysroot) if _find("nvidia-modprobe") else _without_helper(sysroot)
    return [problem for problem in steps if problem]


def _with_helper(sysroot: str) -> Iterator[str | None]:
    # This loads the module, which the rest is read from.
    yield _call("nvidia-modprobe", "-c", str(_CONTROL_MINOR))
    driver = f"{sysroot}/proc/driver/nvidia"
    if not os.path.isdir(driver):
        return
    yield _call("nvidia-modprobe", "-u", "-c", "0")
    for address in sorted(list_folder(f"{driver}/gpus")):
        minor = parse_int(read_pairs(f"{driver}/gpus/{address}/information", ":").get("Device Minor"))
        if minor is not None:
            yield _call("nvidia-modprobe", "-c", str(minor))
    for pattern in _CAPABILITIES:
        for path in sorted(glob.glob(f"{glob.escape(driver)}/capabilities/{pattern}")):
            yield _call("nvidia-modprobe", "-f", path.removeprefix(sysroot))


def _without_helper(sysroot: str) -> Iterator[str | None]:
    """Run by root, NVML makes the nodes that it uses itself. Those of unified memory are not among them."""
    yield _call("nvidia-smi", "-L")
    if not os.path.isdir(f"{sysroot}/proc/driver/nvidia"):
        return
    yield _call("modprobe", "nvidia-uvm")
    major = re.search(r"^ *(\d+) nvidia-uvm$", read_text(f"{sysroot}/proc/devices") or "", re.MULTILINE)
    for minor, name in enumerate(_UVM_NODES):
        path = f"{sysroot}/dev/{name}"
        if major and not os.path.lexists(path):
            try:
                os.mknod(path, stat.S_IFCHR, os.makedev(int(major[1]), minor))
                os.chmod(path, 0o666)
            except OSError as error:
                yield f"cannot create {path}: {error.strerror}"


def _find(program: str) -> str | None:
    return shutil.which(program, path=os.environ.get("PATH", TOOL_PATH))


def _call(program: str, *words: str) -> str | None:
    found, command = _find(program), " ".join((program, *words))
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
