"""RDMA adapters and PCIe switches in a Sysroot, with the kernel's own files and words."""

import shutil
import struct

from tests.support.doubles.sysfs import link, write

_COUNTERS = (
    "link_downed",
    "symbol_error",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_xmit_discards",
    "port_xmit_wait",
    "port_xmit_data",
)
_RATES = {10: "4X SDR", 100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}
# Source Validation, both redirects and Upstream Forwarding: what Linux sets when it starts an IOMMU.
ACS_ON = 0x1D


class Adapter:
    """An adapter with one port, which is up."""

    def __init__(self, root, name, *, link_layer="InfiniBand", board="MT_0000000838", gbps=400, under=None):
        bus = 0xC0 + len(list((root.path / "sys/bus/pci/devices").iterdir()))
        self.pci = root.add_function(f"0000:{bus:02x}:00.0", 0x15B3, 0x1021, 0x020700, under)
        self.interface = f"ens{bus}np0"
        self._root, self.path = root, self.pci.path / "infiniband" / name
        self._port = self.path / "ports/1"
        link(self.path / "device", self.pci.path)
        write(self.path / "board_id", board)
        write(self.path / "fw_ver", "28.39.1002")
        write(self._port / "link_layer", link_layer)
        self.pci.write_all({f"net/{self.interface}/{key}": 0 for key in ("dev_port", "carrier_down_count")})
        for counter in _COUNTERS:
            self.count(counter, 0)
        self.up(gbps)
        link(root.path / "sys/class/infiniband" / name, self.path)

    def up(self, gbps=400):
        self._set("4: ACTIVE", "5: LinkUp", gbps)

    def down(self):
        # The kernel shows a rate even with no link.
        self._set("1: DOWN", "2: Polling", 10)

    def lose_subnet_manager(self):
        self._set("2: INIT", "5: LinkUp", 400)

    def count(self, counter, value, folder="counters"):
        write(self._port / folder / counter, value)

    def make_virtual(self):
        link(self.pci.path / "physfn", self.pci.path.parent)

    def rename(self, name):
        (self._root.path / "sys/class/infiniband" / self.path.name).unlink()
        link(self._root.path / "sys/class/infiniband" / name, self.path)

    def unplug(self):
        (self._root.path / "sys/class/infiniband" / self.path.name).unlink()
        shutil.rmtree(self.path)

    def _set(self, state, physical, gbps):
        # In an order in which no reader sees an active port with the rate of a dead one.
        files = [("rate", f"{gbps} Gb/sec ({_RATES[gbps]})"), ("phys_state", physical), ("state", state)]
        for name, text in files if "ACTIVE" in state else reversed(files):
            write(self._port / name, text)


def set_default_routes(root, **metrics):
    """By interface."""
    lines = [
        f"{name}\t00000000\t0100000A\t0003\t0\t0\t{metric}\t00000000\t0\t0\t0"
        for name, metric in metrics.items()
    ]
    head = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"
    root.write("proc/1/net/route", "\n".join([head, *lines]))


def add_switch(root, ports, bus=0x10):
    """The downstream ports of a PCIe switch under a root port."""
    upstream = root.add_function(f"0000:{bus:02x}:00.0", 0x1000, 0xC030, 0x060400)
    return [
        root.add_function(f"0000:{bus + 1:02x}:{n:02x}.0", 0x1000, 0xC030, 0x060400, upstream)
        for n in range(ports)
    ]


def set_acs(bridge, control, *, as_root=True):
    """Its configuration space, with error reporting first in the list of extended capabilities."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 2 << 16 | 0x01)
    struct.pack_into("<IHH", config, 0x148, 1 << 16 | 0x0D, 0x5F, control)
    bridge.write("config", bytes(config if as_root else config[:64]))


def set_iommu_group(device, number, mode):
    group = device.root.path / f"sys/kernel/iommu_groups/{number}"
    write(group / "type", mode)
    link(device.path / "iommu_group", group)


def add_service(root, pid, name, memlock="unlimited"):
    root.write(f"proc/{pid}/comm", name[:15])
    root.write(f"proc/{pid}/limits", f"Max locked memory         {memlock:<21}{memlock:<21}bytes     ")
