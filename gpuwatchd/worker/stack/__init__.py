"""Facts about an environment, as its own user sees them. Nothing here creates a GPU context.

The daemon reuses some of these modules for the host, so none imports torch until it is called.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from .build import count_devices, describe_build
from .caches import examine_caches
from .isolation import PartError, run_apart
from .libdrm import find_ids_table
from .nodes import describe_account, list_nodes
from .space import measure_space
from .variables import gpu_variables


def inspect(options: dict[str, Any], vendors: dict[str, Any]) -> dict[str, Any]:
    from ..facts import build_vendor

    vendor = build_vendor(vendors)
    masks = [name for each in vendors.values() for name in each["visibility_variables"]]
    nodes = [pattern for each in vendors.values() for pattern in each["node_patterns"]]
    parts: dict[str, Any] = {
        "variables": partial(gpu_variables, masks),
        "account": describe_account,
        "nodes": partial(list_nodes, nodes),
        "build": describe_build,
        "shared_memory": partial(measure_space, "/dev/shm"),
        "caches": partial(examine_caches, vendor),
    }
    if vendor == "amd" and options["cards"]:
        parts["libdrm"] = partial(find_ids_table, options["cards"])
    if vendor in options["countable_vendors"]:
        parts["runtime"] = partial(count_devices, vendors[vendor]["device_type"])
    facts: dict[str, Any] = {"failures": {}}
    for name, part in parts.items():
        try:
            facts[name] = run_apart(part, options["part_seconds"])
        except (PartError, OSError) as error:
            facts["failures"][name] = str(error)
    return facts
