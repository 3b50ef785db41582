"""The versions of a GPU's firmware. Asking can hang with the driver, so a child with a deadline does."""

import json
import sys
import time
from collections.abc import Sequence

from gpuwatchd.host.attributes import label, list_folder, parse_int, read_label, read_pairs
from gpuwatchd.process.child import Child

_POLL_SECONDS = 0.05
_AMD_SUFFIX = "_fw_version"


def read_firmware(sysroot: str, addresses: Sequence[str], timeout: float) -> dict[str, dict[str, str]]:
    """By PCI address. A card that did not answer in time is left out."""
    found: dict[str, dict[str, str]] = {}
    if not addresses:
        return found
    child = Child([sys.executable, "-m", __name__, sysroot.rstrip("/"), *addresses])
    deadline = time.monotonic() + timeout
    lines: list[bytes] = []
    try:
        while not child.ended() and time.monotonic() < deadline:
            lines += child.read_lines(_POLL_SECONDS)
    finally:
        child.stop()
    for line in (*lines, *child.read_lines(0)):
        if line.startswith(b"{") and line.endswith(b"}"):
            found |= json.loads(line)
    return found


def _versions(sysroot: str, address: str) -> dict[str, str]:
    folder = f"{sysroot}/sys/bus/pci/devices/{address}/fw_version"
    amd = {name.removesuffix(_AMD_SUFFIX): read_label(f"{folder}/{name}") for name in list_folder(folder)}
    # amdgpu lists every block that any of its cards has, with zero for those that this one lacks.
    versions = {block: version for block, version in amd.items() if version and parse_int(version, 16)}
    gsp = label(
        read_pairs(f"{sysroot}/proc/driver/nvidia/gpus/{address}/information", ":").get("GPU Firmware")
    )
    return versions | ({"gsp": gsp} if gsp and gsp != "N/A" else {})


if __name__ == "__main__":
    for card in sys.argv[2:]:
        print(json.dumps({card: _versions(sys.argv[1], card)}), flush=True)
