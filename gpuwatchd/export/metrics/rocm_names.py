"""AMD readings under the `amd_rocm_gpu_*` names of Wikimedia's exporter, for dashboards that use those."""

from collections.abc import Iterator, Sequence

from gpuwatchd.config.serving import RocmNames
from gpuwatchd.export.metrics.families import Family, family
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.status import GpuStatus, Status
from gpuwatchd.model.telemetry import Readings

_GAUGES = {
    "usage_percent": ("Share of time the GPU was busy, in percent.", ()),
    "temperature_celsius": ("Temperature of a sensor.", ("location",)),
    "power_consumption_watts": ("Power that the GPU draws.", ()),
    "fan_usage_percent": ("The fan's duty, in percent.", ()),
    "memory_total_bytes": ("GPU memory fitted.", ("memtype",)),
    "memory_used_bytes": ("GPU memory in use.", ("memtype",)),
}
# What rocm-smi calls the one unlabelled sensor of an old driver.
_LOCATIONS = {"temp1": "sensor1"}

# A gauge's name, the values of its labels other than `card`, and the sample's value.
_Row = tuple[str, tuple[str, ...], float | None]


def rocm_families(status: Status, tool: RocmNames) -> list[Family]:
    series: dict[str, list[tuple[tuple[str, ...], float | None]]] = {name: [] for name in _GAUGES}
    # Through amd-smi, that exporter repeats the whole memory as the part that the host can see.
    prefix, memory_types = ("", ("vram", "vis")) if tool == "amd-smi" else ("card", ("vram",))
    unread = {gpu.id: gpu.readings for gpu in status.gpus}
    for number, device in enumerate(_devices(status)):
        # A card's sensors go under the number of its first partition.
        readings = unread.pop(device.pci_address, None) or Readings()
        for name, labels, value in (*_sensors(readings), *_memory(device, readings, memory_types)):
            series[name].append(((f"{prefix}{number}", *labels), value))
    return [
        family(name, meaning, ("card", *labels), series[name], prefix="amd_rocm_gpu_")
        for name, (meaning, labels) in _GAUGES.items()
    ]


def _devices(status: Status) -> list[Gpu]:
    """The devices in the order in which AMD's tools number them.

    That is whatever amdgpu drives, by PCI address, with a card's partitions in place of the card.
    """
    driven = (*status.gpus, *(gpu for gpu in status.unmanaged if gpu.render_node))
    parents = {gpu.parent for gpu in driven}
    devices = (gpu for gpu in driven if gpu.vendor == "amd" and gpu.id not in parents)
    return sorted(devices, key=lambda gpu: gpu.id)


def _sensors(readings: Readings) -> Iterator[_Row]:
    yield "usage_percent", (), _percent(readings.utilization_ratio)
    yield "power_consumption_watts", (), readings.power_watts
    yield "fan_usage_percent", (), _percent(readings.fan_ratio)
    for each in readings.temperatures:
        yield "temperature_celsius", (_LOCATIONS.get(each.sensor, each.sensor),), each.celsius


def _memory(device: Gpu, readings: Readings, memory_types: Sequence[str]) -> Iterator[_Row]:
    total, used = readings.memory_total_bytes, readings.memory_used_bytes
    if device.parent:
        # The driver's figures are the whole card's, so a partition's use is that of its processes.
        processes = device.processes if isinstance(device, GpuStatus) else None
        total, used = None, None if processes is None else sum(each.memory_bytes or 0 for each in processes)
    for kind in memory_types:
        yield "memory_total_bytes", (kind,), total
        yield "memory_used_bytes", (kind,), used


def _percent(ratio: float | None) -> float | None:
    return None if ratio is None else round(ratio * 100)
