"""Reading ACS, the IOMMU's mode and the rest of a PeerSetup."""

import os
import re
import struct
from collections.abc import Sequence

from gpuwatchd.host.attributes import list_folder, present, read_bytes, read_int, read_label, read_text
from gpuwatchd.host.fabric.memlock import read_memlock_limits
from gpuwatchd.host.pci import ADDRESS, Bus
from gpuwatchd.model.fabric import FabricPort, PciPlace, PeerSetup

_EXTENDED_CAPABILITIES, _CONFIG_BYTES = 0x100, 0x1000
_ACS_ID, _ACS_CONTROL = 0x0D, 6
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
    return PeerSetup(
        needs_isolation=_needs_isolation(sysroot),
        places=places,
        redirects=present({bridge: _redirects(f"{devices}/{bridge}/config") for bridge in bridges}),
        memlock=read_memlock_limits(sysroot, pids) if ports else (),
        nvswitches=switches,
        # Under hidepid, root's processes are all missing.
        fabric_manager_runs=_FABRIC_MANAGER in pids
        if _FABRIC_MANAGER in pids or "1" in pids.values()
        else None,
    )


def _place(path: str) -> PciPlace:
    group = os.path.realpath(f"{path}/iommu_group")
    return PciPlace(
        bridges=tuple(filter(ADDRESS.fullmatch, os.path.dirname(path).split("/"))),
        iommu_group=os.path.basename(group) if os.path.islink(f"{path}/iommu_group") else None,
        iommu_mode=read_label(f"{group}/type"),
    )


def _redirects(path: str) -> bool | None:
    try:
        config = read_bytes(path)
    except OSError:
        return None
    # Anyone but root gets only the first 64 bytes.
    if len(config) <= _EXTENDED_CAPABILITIES:
        return None
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header, control = struct.unpack_from(f"<I{_ACS_CONTROL - 4}xH", config, offset)
        if header & 0xFFFF == _ACS_ID:
            return bool(control & _ACS_REDIRECTS)
        offset = header >> 20 & _CONFIG_BYTES - 4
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
