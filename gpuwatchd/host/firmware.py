"""The versions of a GPU's firmware. Asking can hang with the driver, so a child with a deadline does."""

import json
import sys
import time
from collections.abc import Mapping

from gpuwatchd.host.vendors import vendor_named
from gpuwatchd.process.child import Child

_POLL_SECONDS = 0.05


def read_firmware(sysroot: str, vendors: Mapping[str, str], timeout: float) -> dict[str, dict[str, str]]:
    """`vendors` and the result are by PCI address. A card that did not answer in time is left out."""
    found: dict[str, dict[str, str]] = {}
    if not vendors:
        return found
    child = Child([sys.executable, "-m", __name__, sysroot.rstrip("/"), json.dumps(dict(vendors))])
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


if __name__ == "__main__":
    for address, vendor in json.loads(sys.argv[2]).items():
        print(json.dumps({address: vendor_named(vendor).firmware_versions(sys.argv[1], address)}), flush=True)
