"""Print whose build of torch suits this machine, or the one under SYSROOT: a vendor's name, or cpu."""

import sys
from pathlib import Path

from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.host.monitor import HostMonitor


def main(sysroot: Path) -> None:
    monitor = HostMonitor(sysroot, TelemetrySettings(pyrsmi=False))
    vendors = [gpu.vendor for gpu in monitor.sample().gpus if gpu.state != "unmanaged"]
    monitor.close()
    print(max(vendors, key=vendors.count, default="cpu"))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/"))
