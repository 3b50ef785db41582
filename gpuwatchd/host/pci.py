"""The GPUs on the PCI bus. Reads only what the kernel answers from memory, so the daemon itself may."""

import os
import re

from msgspec import Struct

from gpuwatchd.host.attributes import label, list_folder, parse_int, read_int, read_pairs, read_text
from gpuwatchd.host.vendors import all_vendors, compute_drivers
from gpuwatchd.model.gpu import Vendor

ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# Display controllers and processing accelerators, which leaves out a card's audio function and NVSwitches.
_GPU_CLASSES = (0x03, 0x12)


class PciFunction(Struct, frozen=True, kw_only=True):
    """A GPU as the PCI bus shows it, whether or not a driver is bound."""

    address: str
    vendor: Vendor
    # Its sysfs folder, with links resolved.
    path: str
    device_id: int | None = None
    revision: int | None = None
    driver: str | None = None
    # The inode of the link to its driver. sysfs numbers its entries in turn, so each binding gets a new one.
    binding: int | None = None
    # An SR-IOV function, or one that driver_override sets aside for a virtual machine.
    for_guests: bool = False
    suspended: bool = False

    @property
    def bridges(self) -> list[str]:
        """The folders of the bridges above it, nearest first."""
        found = []
        path = os.path.dirname(self.path)
        while ADDRESS.fullmatch(os.path.basename(path)):
            found.append(path)
            path = os.path.dirname(path)
        return found


class Bus(Struct, frozen=True, kw_only=True):
    """The result of one scan of the PCI bus."""

    gpus: tuple[PciFunction, ...] = ()
    # False where no PCI device at all can be seen, so that finding no GPU proves nothing.
    visible: bool = False


class BusScanner:
    """Finds the known vendors' GPUs in sysfs."""

    def __init__(self, sysroot: str) -> None:
        self._sys = f"{sysroot}/sys"
        self._vendors: dict[int | None, Vendor] = {vendor.pci_id: vendor.name for vendor in all_vendors()}
        self._addresses: list[str] = []
        # A server has hundreds of functions, which need reading only when the list changes.
        self._not_gpus: set[str] = set()

    def scan(self) -> Bus:
        addresses = list_folder(f"{self._sys}/bus/pci/devices")
        if addresses != self._addresses:
            self._addresses, self._not_gpus = addresses, set()
        folders = [f"{self._sys}/bus/pci/devices/{address}" for address in addresses]
        cards = (name for name in list_folder(f"{self._sys}/class/drm") if re.fullmatch(r"card\d+", name))
        folders += (f"{self._sys}/class/drm/{card}/device" for card in cards)
        found: dict[str, PciFunction] = {}
        paths = set()
        for folder in folders:
            if folder in self._not_gpus or _link_name(folder) in found:
                continue
            path = _resolved(folder)
            if path not in paths and (function := self._read(folder, path)):
                found.setdefault(function.address, function)
                paths.add(path)
        return Bus(gpus=tuple(found[address] for address in sorted(found)), visible=bool(addresses))

    def _read(self, folder: str, path: str) -> PciFunction | None:
        vendor_id, class_code = read_int(f"{folder}/vendor", 16), read_int(f"{folder}/class", 16)
        if vendor_id is not None and class_code is not None and not self._is_gpu(vendor_id, class_code):
            self._not_gpus.add(folder)
            return None
        address, driver = os.path.basename(path), _link_name(f"{path}/driver")
        device_id = read_int(f"{path}/device", 16)
        if None in (vendor_id, class_code, device_id, driver) or not ADDRESS.fullmatch(address):
            # Only as a last resort: some kernels lock the device for this file.
            event = read_pairs(f"{path}/uevent", "=")
            event_vendor, _, event_device = event.get("PCI_ID", "").partition(":")
            vendor_id = vendor_id or parse_int(event_vendor, 16)
            device_id = device_id or parse_int(event_device, 16)
            class_code = class_code or parse_int(event.get("PCI_CLASS"), 16)
            driver = driver or event.get("DRIVER")
            address = event.get("PCI_SLOT_NAME", os.path.basename(folder)).lower()
        if class_code is None and driver in compute_drivers():
            class_code = _GPU_CLASSES[0] << 16
        if not self._is_gpu(vendor_id, class_code) or not ADDRESS.fullmatch(address):
            return None
        return PciFunction(
            address=address,
            vendor=self._vendors[vendor_id],
            path=path,
            device_id=device_id,
            revision=read_int(f"{path}/revision", 16),
            driver=label(driver),
            binding=_inode(f"{path}/driver"),
            for_guests=driver is None and _is_for_guests(path),
            suspended=is_suspended(path),
        )

    def _is_gpu(self, vendor_id: int | None, class_code: int | None) -> bool:
        return vendor_id in self._vendors and class_code is not None and class_code >> 16 in _GPU_CLASSES


def is_suspended(path: str) -> bool:
    return read_text(f"{path}/power/runtime_status") in ("suspended", "suspending")


def pci_paths(bus: Bus) -> dict[str, str]:
    """Maps the address of each GPU, and of each bridge that leads to it alone, to the GPU's."""
    below: dict[str, list[str]] = {}
    for function in bus.gpus:
        for address in (function.address, *map(os.path.basename, function.bridges)):
            below.setdefault(address, []).append(function.address)
    return {address: gpus[0] for address, gpus in below.items() if len(gpus) == 1}


def format_address(domain: int, bus: int, device: int, function: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}"


def _is_for_guests(path: str) -> bool:
    override = read_text(f"{path}/driver_override")
    return override in ("vfio-pci", "pci-stub") or os.path.lexists(f"{path}/physfn")


def _resolved(path: str) -> str:
    """Asks the kernel, because `realpath` costs more than all the reads of a scan together."""
    try:
        descriptor = os.open(path, os.O_PATH)
        try:
            return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
        finally:
            os.close(descriptor)
    except OSError:
        return os.path.realpath(path)


def _link_name(path: str) -> str | None:
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None
