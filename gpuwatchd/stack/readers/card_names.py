"""What an AMD card is really called, when amdgpu.ids may not say."""

import re
from collections.abc import Iterable

from gpuwatchd.host.inventory import has_generic_name
from gpuwatchd.host.paths import read_host_text
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.stack import IdsTable

_PCI_IDS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")
# By device, or by device and revision where one chip is sold as several cards.
_COMPUTE_CARDS = {
    "66A1:02": "Instinct MI50 / MI60",
    "66A1:06": "Radeon Pro VII",
    "66AF": "Radeon VII",
    "738C": "Instinct MI100",
    "7408": "Instinct MI250X",
    "740C": "Instinct MI250 / MI250X",
    "740F": "Instinct MI210",
    "74A0": "Instinct MI300A",
    "74A1": "Instinct MI300X",
    "74A2": "Instinct MI308X",
    "74A5": "Instinct MI325X",
    "74B5": "Instinct MI300X VF",
    "75A0": "Instinct MI350X",
    "75A3": "Instinct MI355X",
    "73A1": "Radeon Pro V620",
    "73A3": "Radeon Pro W6800",
    "73BF:C0": "Radeon RX 6900 XT",
    "73BF:C1": "Radeon RX 6800 XT",
    "73BF:C3": "Radeon RX 6800",
    "7448": "Radeon Pro W7900",
    "745E": "Radeon Pro W7800",
    "744C:C8": "Radeon RX 7900 XTX",
    "744C:CC": "Radeon RX 7900 XT",
    "744C:CE": "Radeon RX 7900 GRE",
    "747E:C8": "Radeon RX 7800 XT",
    "7550:C0": "Radeon RX 9070 XT",
    "7550:C3": "Radeon RX 9070",
    "7551": "Radeon AI PRO R9700",
}


def card_name(sysroot: str, gpu: Gpu, key: str, tables: Iterable[IdsTable]) -> str:
    if listed := next((table.names[key] for table in tables if key in table.names), None):
        return listed
    device = key.partition(":")[0]
    if known := _COMPUTE_CARDS.get(key) or _COMPUTE_CARDS.get(device):
        return f"AMD {known}"
    return (_in_pci_ids(sysroot, device) if has_generic_name(gpu) else None) or gpu.name


def _in_pci_ids(sysroot: str, device: str) -> str | None:
    for path in _PCI_IDS:
        # A vendor's devices follow it, indented, with comments and empty lines between them.
        amd = re.search(r"^1002 .*\n((?:(?:[\t#].*)?\n)*)", read_host_text(sysroot, path) + "\n", re.M)
        if amd and (entry := re.search(rf"^\t{device} +(\S.*)", amd[1], re.M | re.I)):
            return f"AMD {entry[1].strip()}"
    return None
