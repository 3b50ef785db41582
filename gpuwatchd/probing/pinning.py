"""Showing a worker only its own physical GPUs, and telling it how to recognise them."""

from typing import Any

import msgspec

from gpuwatchd.host.vendors import all_vendors, vendor_named
from gpuwatchd.model.gpu import Gpu


def visibility_variables(gpu: Gpu, *peers: Gpu) -> dict[str, str | None]:
    """The variables to set before torch is imported. None removes one."""
    if gpu.vendor == "cpu":
        return {}
    selectors = gpu.selector and ",".join(each.selector or "" for each in (gpu, *peers))
    return vendor_named(gpu.vendor).pinning_variables(selectors, 1 + len(peers))


def vendor_descriptions() -> dict[str, dict[str, Any]]:
    """What a worker, which cannot import the vendors' folders, needs to know of each."""
    return {
        vendor.name: {
            **msgspec.structs.asdict(vendor.torch),
            "node_patterns": vendor.nodes.patterns,
            "visibility_variables": vendor.visibility.variables,
        }
        for vendor in all_vendors()
    }


def target(gpu: Gpu, *peers: Gpu) -> dict[str, Any]:
    # Whether torch reports a partition's own UUID or its card's depends on the runtime's version,
    # so a partition is recognised by its card's PCI address alone.
    uuids = [gpu.uuid] if gpu.uuid and gpu.parent is None else []
    return {
        "vendor": gpu.vendor,
        "pci_address": gpu.pci_address,
        "uuids": uuids,
        "peers": [target(peer) for peer in peers],
    }
