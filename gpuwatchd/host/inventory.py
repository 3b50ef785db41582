"""Joining what the bus and the vendor interfaces say into one list of GPUs."""

import re
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from gpuwatchd.host.pci import PciFunction
from gpuwatchd.model.gpu import Gpu, GpuState

COMPUTE_DRIVERS = {"amd": "amdgpu", "nvidia": "nvidia"}
# Ryzen graphics, from Carrizo to Strix Halo. The device ids serve when no driver is there to name the chip.
_INTEGRATED_ARCHES = re.compile(r"gfx(801|810|90[29c]|103[3567]|1103|115[0-3])")
_INTEGRATED_DEVICE_IDS = frozenset(
    (0x1114, 0x13C0, 0x1506, 0x150E, 0x1586, 0x15BF, 0x15C8, 0x15D8, 0x15DD, 0x15E7, 0x1636)
) | frozenset((0x1638, 0x163F, 0x164C, 0x164D, 0x164E, 0x1681, 0x1900, 0x1901, 0x9874, 0x98E4))


def gpu_on_bus(function: PciFunction) -> Gpu:
    """What the bus alone can say. A vendor interface that lists the GPU knows better."""
    state, reason = _bus_state(function)
    return Gpu(
        id=function.address,
        vendor=function.vendor,
        name=generic_name(function.vendor, function.device_id),
        state=state,
        state_reason=reason,
        pci_device_id=function.device_id,
        pci_revision=function.revision,
        on_bus=True,
    )


def generic_name(vendor: str, device_id: int | None) -> str:
    return f"{vendor.upper()} GPU" + (f" {device_id:#06x}" if device_id else "")


def has_generic_name(gpu: Gpu) -> bool:
    return gpu.name == generic_name(gpu.vendor, gpu.pci_device_id)


def in_state(gpu: Gpu, state: GpuState, reason: str) -> Gpu:
    return replace(gpu, state=state, state_reason=reason)


def is_excluded(gpu: Gpu, exclude: Collection[str]) -> bool:
    """`exclude` is in lower case."""
    return any(name and name.lower() in exclude for name in (gpu.id, gpu.uuid))


def settle(gpus: Iterable[Gpu], known: Mapping[str, Gpu], exclude: Collection[str]) -> tuple[Gpu, ...]:
    """Sort `gpus`, name those that cannot name themselves just now, and mark those that are not ours."""
    listed = [recall(gpu, known.get(gpu.id)) for gpu in sorted(gpus, key=listing_order)]
    beside_discrete = not all(map(_is_integrated, listed))
    settled: dict[str, Gpu] = {}
    for gpu in listed:
        if gpu.parent in settled and settled[gpu.parent].state == "unmanaged":
            continue
        if is_excluded(gpu, exclude):
            gpu = in_state(gpu, "unmanaged", "excluded by the configuration")
        elif beside_discrete and _is_integrated(gpu):
            gpu = in_state(gpu, "unmanaged", "an integrated GPU beside a discrete card")
        settled[gpu.id] = gpu
    return tuple(settled.values())


def _bus_state(function: PciFunction) -> tuple[GpuState, str]:
    if function.for_guests:
        return "unmanaged", "set aside for a virtual machine"
    if function.driver is None:
        return "no_driver", "it is on the PCI bus, but no kernel driver is bound to it"
    if function.driver != COMPUTE_DRIVERS[function.vendor]:
        return "unmanaged", f"bound to {function.driver}"
    if function.suspended:
        return "suspended", "runtime-suspended"
    return "unreadable", f"bound to {function.driver}, which could not be asked"


def recall(gpu: Gpu, before: Gpu | None) -> Gpu:
    """A GPU that is asleep or without a driver cannot say who it is."""
    if before is None or before.pci_device_id != gpu.pci_device_id:
        return gpu
    if has_generic_name(gpu):
        gpu = replace(gpu, name=before.name)
    if gpu.state in ("ready", "partitioned") or gpu.uuid not in (None, before.uuid):
        return gpu
    return replace(
        gpu,
        uuid=before.uuid,
        arch=gpu.arch or before.arch,
        vbios=gpu.vbios or before.vbios,
        driver=gpu.driver or before.driver,
        index=before.index if gpu.index is None else gpu.index,
        selector=gpu.selector or before.selector,
    )


def _is_integrated(gpu: Gpu) -> bool:
    return gpu.vendor == "amd" and (
        bool(_INTEGRATED_ARCHES.fullmatch(gpu.arch or "")) or gpu.pci_device_id in _INTEGRATED_DEVICE_IDS
    )


def listing_order(gpu: Gpu) -> tuple[str, int, str]:
    return gpu.pci_address, len(gpu.id), gpu.id
