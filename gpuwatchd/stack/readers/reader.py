"""Reads the host's stack into a HostStack: cards, amdgpu.ids, device files, modules and shared memory."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatchd.host.attributes import read_text
from gpuwatchd.host.paths import host_file, link_target, read_host_text
from gpuwatchd.host.vendors import all_vendors, compute_drivers
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import AmdCard, DeviceNode, HostStack, Space
from gpuwatchd.stack.readers.card_names import card_name
from gpuwatchd.stack.readers.ids_tables import read_ids_tables
from gpuwatchd.stack.readers.modules import read_module
from gpuwatchd.worker.stack.ids_table import card_key
from gpuwatchd.worker.stack.nodes import list_nodes
from gpuwatchd.worker.stack.space import measure_space


def read_host_stack(sysroot: Path, sample: HostSample) -> HostStack:
    root = os.path.realpath(sysroot).rstrip("/")
    managed = [gpu for gpu in sample.gpus if gpu.state != "unmanaged"]
    keys = {
        gpu: card_key(gpu.pci_device_id, gpu.pci_revision)
        for gpu in managed
        if gpu.vendor == "amd" and not gpu.parent
        if gpu.pci_device_id is not None and gpu.pci_revision is not None
    }
    tables = read_ids_tables(root, sorted(set(keys.values())))
    modules = {
        vendor.name: read_module(root, vendor.driver, sample.kernel_release)
        for vendor in all_vendors()
        if any(gpu.vendor == vendor.name for gpu in managed)
    }
    return HostStack(
        own_root=not root,
        amd_cards=tuple(
            AmdCard(gpu=gpu.id, key=key, name=card_name(root, gpu, key, tables)) for gpu, key in keys.items()
        ),
        ids_tables=tables,
        nodes=_read_nodes(root),
        modules={vendor: module for vendor, module in modules.items() if module},
        shared_memory=msgspec.convert(measure_space(host_file(root, "/dev/shm")), Space | None),
        sleeping_bystanders=tuple(gpu.id for gpu in sample.gpus if _is_sleeping_bystander(root, gpu)),
    )


def _read_nodes(root: str) -> tuple[DeviceNode, ...]:
    patterns = [pattern for vendor in all_vendors() for pattern in vendor.nodes.patterns]
    nodes = msgspec.convert(list_nodes(patterns, root), tuple[DeviceNode, ...])
    # Under a sysroot, our own names for the host's groups mean nothing.
    lines = read_host_text(root, "/etc/group").splitlines() if root else []
    if not lines:
        return nodes
    groups = {fields[2]: fields[0] for fields in (line.split(":") for line in lines) if len(fields) > 2}
    return tuple(replace(node, group=groups.get(str(node.gid))) for node in nodes)


def _is_sleeping_bystander(root: str, gpu: Gpu) -> bool:
    if gpu.state != "unmanaged":
        return False
    device = f"{root}/sys/bus/pci/devices/{gpu.pci_address}"
    driver = os.path.basename(link_target(f"{device}/driver") or "")
    return driver in compute_drivers() and read_text(f"{device}/power/runtime_status") == "suspended"
