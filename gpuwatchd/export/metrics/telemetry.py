"""A sample's readings as Prometheus metrics. What was not read has no series."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from gpuwatchd.export.metrics.fabric import fabric_families
from gpuwatchd.export.metrics.families import Family, family
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.telemetry import Readings

# A series' label values, and its sample's value.
_Row = tuple[tuple[str, ...], float | None]
_Rows = Callable[[Readings], Iterable[_Row]]


class _Spec(NamedTuple):
    name: str
    help: str
    rows: _Rows
    labels: tuple[str, ...] = ()


def _one(field: str) -> _Rows:
    get = attrgetter(field)
    return lambda readings: [((), get(readings))]


def _each(field: str) -> _Rows:
    get: Callable[[Readings], Mapping[str, float]] = attrgetter(field)
    return lambda readings: (((key,), value) for key, value in get(readings).items())


def _temperatures(readings: Readings) -> Iterator[_Row]:
    return (((each.sensor,), each.celsius) for each in readings.temperatures)


def _temperature_limits(readings: Readings) -> Iterator[_Row]:
    for each in readings.temperatures:
        yield (each.sensor, "slowdown"), each.slowdown_celsius
        yield (each.sensor, "shutdown"), each.shutdown_celsius


def _ras_errors(readings: Readings) -> Iterator[_Row]:
    for block, counts in readings.ras_errors.items():
        yield from (((block, kind), count) for kind, count in counts.items())


def _recovery_needed(readings: Readings) -> Iterator[_Row]:
    yield (), None if readings.recovery_action is None else readings.recovery_action != "none"


def _links(readings: Readings) -> Iterator[_Row]:
    return (((link.kind, link.name), link.up) for link in readings.links or ())


def _link_errors(readings: Readings) -> Iterator[_Row]:
    # Summed over the kinds of error, or eight GPUs with 18 links each would make 576 series.
    return (
        ((link.kind, link.name), sum(link.errors.values())) for link in readings.links or () if link.errors
    )


def _fabric_ready(readings: Readings) -> Iterator[_Row]:
    yield (), None if readings.fabric is None else readings.fabric.state == "completed"


def _fabric_problems(readings: Readings) -> Iterator[_Row]:
    return (((name,), on) for name, on in (readings.fabric.problems if readings.fabric else {}).items())


def _routes(readings: Readings) -> Iterator[_Row]:
    return (((route.peer, route.kind), route.hops) for route in readings.routes)


_SPECS = (
    _Spec("utilization_ratio", "Share of time the GPU was busy.", _one("utilization_ratio")),
    _Spec("memory_busy_ratio", "Share of time its memory was busy.", _one("memory_busy_ratio")),
    _Spec("memory_used_bytes", "GPU memory in use.", _one("memory_used_bytes")),
    _Spec("memory_total_bytes", "GPU memory fitted.", _one("memory_total_bytes")),
    _Spec("temperature_celsius", "Temperature of a sensor.", _temperatures, ("sensor",)),
    _Spec("temperature_limit_celsius", "A sensor's limit.", _temperature_limits, ("sensor", "limit")),
    _Spec("power_watts", "Power drawn.", _one("power_watts")),
    _Spec("power_cap_watts", "Power limit in force.", _one("power_cap_watts")),
    _Spec("energy_joules_total", "Energy used.", _one("energy_joules")),
    _Spec("fan_ratio", "Fan setting as a share of its maximum.", _one("fan_ratio")),
    _Spec("fan_rpm", "Fan speed in revolutions per minute.", _one("fan_rpm")),
    _Spec("clock_hertz", "Current clock frequency.", _each("clocks_hertz"), ("clock",)),
    _Spec("throttled", "1 while this reason holds clocks down.", _each("throttle_reasons"), ("reason",)),
    _Spec("ecc_errors_total", "ECC errors since the driver loaded.", _each("ecc_errors"), ("kind",)),
    _Spec("ecc_lifetime_errors_total", "ECC errors ever recorded.", _each("ecc_lifetime_errors"), ("kind",)),
    _Spec("ras_errors_total", "Errors by hardware block.", _ras_errors, ("block", "kind")),
    _Spec("remapped_rows", "Memory rows remapped, by cause.", _each("remapped_rows"), ("kind",)),
    _Spec("retired_pages", "Memory pages taken out of use.", _one("retired_pages")),
    _Spec("retirement_pending", "1 while faulty memory awaits retirement.", _one("retirement_pending")),
    _Spec("retirement_failed", "1 if faulty memory could not be retired.", _one("retirement_failed")),
    _Spec("fault_flag", "1 while the driver flags this fault.", _each("fault_flags"), ("flag",)),
    _Spec("persistence_mode", "1 while the driver keeps the idle GPU started.", _one("persistence_mode")),
    _Spec("recovery_needed", "1 while the driver asks for a reset or reboot.", _recovery_needed),
    _Spec("pcie_lanes", "Width of the PCIe link.", _one("pcie.width")),
    _Spec("pcie_max_lanes", "Width that card and slot allow.", _one("pcie.max_width")),
    _Spec("pcie_transfers_per_second", "Speed of each PCIe lane.", _one("pcie.transfers_per_second")),
    _Spec("pcie_max_transfers_per_second", "Best lane speed allowed.", _one("pcie.max_transfers_per_second")),
    _Spec("pcie_replays_total", "PCIe packets sent again.", _one("pcie_replays")),
    _Spec("pcie_errors_total", "PCIe errors reported through AER.", _each("aer_errors"), ("kind",)),
    _Spec("link_up", "1 while an NVLink or XGMI link is up.", _links, ("kind", "link")),
    _Spec(
        "link_errors_total", "Replays, recoveries and CRC errors on a link.", _link_errors, ("kind", "link")
    ),
    _Spec("nvlink_fabric_ready", "1 once the GPU has joined its NVSwitch fabric.", _fabric_ready),
    _Spec("nvlink_fabric_problem", "1 while the fabric has this problem.", _fabric_problems, ("problem",)),
    _Spec("peer_hops", "Hops to another GPU.", _routes, ("peer", "kind")),
)


def telemetry_families(sample: HostSample) -> Iterator[Family]:
    for spec in _SPECS:
        rows = (
            ((gpu, *labels), value)
            for gpu, readings in sample.readings.items()
            for labels, value in spec.rows(readings)
        )
        yield family(f"gpu_{spec.name}", spec.help, ("gpu", *spec.labels), rows)
    yield from _process_families(sample)
    yield from fabric_families(sample.physical_ports)
    yield from _collector_families(sample)


def _process_families(sample: HostSample) -> Iterator[Family]:
    counts = (((gpu,), sum(not each.graphics for each in found)) for gpu, found in sample.processes.items())
    yield family("gpu_processes", "Processes computing on the GPU.", ("gpu",), counts)
    by_user: Counter[tuple[str, ...]] = Counter()
    # A process on a partition is listed on its card too, and must not be counted twice.
    parents = {gpu.parent for gpu in sample.gpus}
    for gpu, found in sample.processes.items():
        for process in found:
            if gpu not in parents and process.user and process.memory_bytes is not None:
                by_user[gpu, process.user] += process.memory_bytes
    yield family("gpu_user_memory_bytes", "GPU memory held by a user.", ("gpu", "user"), by_user.items())


def _collector_families(sample: HostSample) -> Iterator[Family]:
    for name, field, help_text in (
        (
            "success",
            "success",
            "1 if the source answered in the latest sample, which scrapes are served from.",
        ),
        ("duration_seconds", "duration_seconds", "How long the source took in the latest sample."),
        ("last_success_timestamp_seconds", "last_success", "When the source last answered in full."),
    ):
        rows = (((status.name,), getattr(status, field)) for status in sample.collectors)
        yield family(f"collector_{name}", help_text, ("collector",), rows)
