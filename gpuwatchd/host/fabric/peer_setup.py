"""Reading ACS, the IOMMU's mode and the rest of a PeerSetup."""

import os
import re
import struct
from collections.abc import Sequence

from gpuwatchd.host.attributes import list_folder, present, read_int, read_label, read_text
from gpuwatchd.host.fabric.memlock import read_memlock_limits
from gpuwatchd.host.pci import ADDRESS, Bus
from gpuwatchd.model.fabric import FabricPort, PciPlace, PeerSetup

_EXTENDED_CAPABILITIES, _ACS_ID = 0x100, 0x0D
# A header with the id and the next offset; then, for ACS, what it can do and what is turned on.
_CAPABILITY = struct.Struct("<IHH")
# P2P Request Redirect and P2P Completion Redirect. Source Validation alone sends nothing the long way.
_ACS_REDIRECTS = 0x04 | 0x08
_NVSWITCH = (0x10DE, 0x068000)
# The kernel cuts a process's name to 15 characters.
_FABRIC_MANAGER = "nv-fabricmanage"


def read_peer_setup(sysroot: str, bus: Bus, ports: Sequence[FabricPort]) -> PeerSetup:
    devices = f"{sysroot}/sys/bus/pci/devices"
    paths = {gpu.address: gpu.path for gpu in bus.gpus}
    for address in {port.pci_address for port in ports if port.pci_address and port.role == "compute"}:
        paths[address] = os.path.realpath(f"{devices}/{address}")
    places = {address: _place(path) for address, path in paths.items()}
    # Reading a sleeping bridge's registers would wake it.
    asleep = {bridge for gpu in bus.gpus if gpu.suspended for bridge in places[gpu.address].bridges}
    bridges = {bridge for place in places.values() for bridge in place.bridges[1:]} - asleep
    switches = sum(
        (read_int(f"{devices}/{name}/vendor", 16), read_int(f"{devices}/{name}/class", 16)) == _NVSWITCH
        for name in list_folder(devices)
    )
    pids = _first_pids(sysroot) if switches or ports else {}
    # Under hidepid, root's processes are all missing.
    sees_services = "1" in pids.values()
    return PeerSetup(
        needs_isolation=_needs_isolation(sysroot),
        places=places,
        redirects=present({bridge: _redirects(f"{devices}/{bridge}/config") for bridge in bridges}),
        memlock=read_memlock_limits(sysroot, pids) if ports else (),
        nvswitches=switches,
        fabric_manager_runs=_FABRIC_MANAGER in pids if sees_services else None,
    )


def _place(path: str) -> PciPlace:
    group = os.path.realpath(f"{path}/iommu_group")
    return PciPlace(
        bridges=tuple(filter(ADDRESS.fullmatch, os.path.dirname(path).split("/"))),
        iommu_group=os.path.basename(group) if os.path.islink(f"{path}/iommu_group") else None,
        iommu_mode=read_label(f"{group}/type"),
    )


def _redirects(path: str) -> bool | None:
    """Follows the list of capabilities, since some devices fail when all their registers are read."""
    offset, seen = _EXTENDED_CAPABILITIES, set()
    try:
        with open(path, "rb", buffering=0) as config:
            while offset >= _EXTENDED_CAPABILITIES and offset not in seen:
                seen.add(offset)
                header, _, control = _CAPABILITY.unpack(os.pread(config.fileno(), _CAPABILITY.size, offset))
                if header & 0xFFFF == _ACS_ID:
                    return bool(control & _ACS_REDIRECTS)
                offset = header >> 20 & 0xFFC
    # Anyone but root gets only the first 64 bytes.
    except (OSError, struct.error):
        return None
    return False


def _needs_isolation(sysroot: str) -> bool:
    is_guest = re.search(
        r"^flags\s*:.* hypervisor\b", read_text(f"{sysroot}/proc/cpuinfo") or "", re.MULTILINE
    )
    return bool(is_guest) or any("smmu" in name for name in list_folder(f"{sysroot}/sys/class/iommu"))


def _first_pids(sysroot: str) -> dict[str, str]:
    """By name, the process with the lowest id."""
    pids = sorted(
        (name for name in list_folder(f"{sysroot}/proc") if name.isdecimal()), key=int, reverse=True
    )
    return {name: pid for pid in pids if (name := read_text(f"{sysroot}/proc/{pid}/comm"))}
