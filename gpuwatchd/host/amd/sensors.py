"""An awake AMD card's sensors. Never `pcie_bw`, which sleeps for a second, or `xgmi_error`, which clears."""

import re

from gpuwatchd.host.amd import PCI_ID
from gpuwatchd.host.amd.gpu_metrics import GpuMetrics
from gpuwatchd.host.attributes import list_folder, present, ratio, read_int, read_label, read_text, scaled
from gpuwatchd.host.pci import PciFunction
from gpuwatchd.host.sampler import pcie
from gpuwatchd.model.telemetry import PcieLink, Readings, Temperature

_HOTTEST_CELSIUS = 200


def read_sensors(function: PciFunction, table: GpuMetrics) -> Readings:
    device = function.path
    folders = [name for name in list_folder(f"{device}/hwmon") if name.startswith("hwmon")]
    hwmon = f"{device}/hwmon/{folders[0] if folders else 'hwmon0'}"
    # The second die of an MI250 has no power sensor of its own and says 0.
    microwatts = read_int(f"{hwmon}/power1_average") or read_int(f"{hwmon}/power1_input") or None
    return Readings(
        utilization_ratio=read_utilization(device),
        memory_busy_ratio=ratio(read_int(f"{device}/mem_busy_percent")),
        memory_used_bytes=read_int(f"{device}/mem_info_vram_used"),
        memory_total_bytes=read_int(f"{device}/mem_info_vram_total") or None,
        temperatures=_read_temperatures(hwmon),
        power_watts=scaled(microwatts, 1e6),
        power_cap_watts=scaled(read_int(f"{hwmon}/power1_cap") or None, 1e6),
        energy_joules=scaled(read_int(f"{hwmon}/energy1_input"), 1e6) or table.energy_joules,
        fan_ratio=_read_fan_ratio(hwmon),
        fan_rpm=read_int(f"{hwmon}/fan1_input"),
        clocks_hertz=present(
            {
                "core": _read_clock(f"{hwmon}/freq1_input", f"{device}/pp_dpm_sclk"),
                "memory": _read_clock(f"{hwmon}/freq2_input", f"{device}/pp_dpm_mclk"),
            }
        ),
        throttle_reasons=table.throttle_reasons,
        pcie=_read_slot_link(function, table.pcie),
        pcie_replays=read_int(f"{device}/pcie_replay_count"),
        aer_errors=pcie.read_aer_errors(device),
        links=table.xgmi_links or None,
    )


def read_utilization(device: str) -> float | None:
    return ratio(read_int(f"{device}/gpu_busy_percent"))


def read_free_memory(device: str) -> int | None:
    """From the driver's own accounts, so a sleeping GPU sleeps on."""
    total, used = read_int(f"{device}/mem_info_vram_total"), read_int(f"{device}/mem_info_vram_used")
    return max(0, total - used) if total and used is not None else None


def _read_temperatures(hwmon: str) -> tuple[Temperature, ...]:
    found: dict[str, Temperature] = {}
    for name in list_folder(hwmon):
        stem = name.removesuffix("_input")
        if stem == name or not re.fullmatch(r"temp[0-9]+", stem):
            continue
        if celsius := _read_celsius(f"{hwmon}/{name}"):
            sensor = read_label(f"{hwmon}/{stem}_label") or stem
            sensor = stem if sensor in found else sensor
            found[sensor] = Temperature(
                sensor=sensor,
                celsius=celsius,
                slowdown_celsius=_read_celsius(f"{hwmon}/{stem}_crit"),
                shutdown_celsius=_read_celsius(f"{hwmon}/{stem}_emergency"),
            )
    return tuple(found.values())


def _read_celsius(path: str) -> float | None:
    celsius = scaled(read_int(path), 1000)
    return celsius if celsius and celsius <= _HOTTEST_CELSIUS else None


def _read_fan_ratio(hwmon: str) -> float | None:
    duty = read_int(f"{hwmon}/pwm1")
    if duty is None:
        return None
    full = read_int(f"{hwmon}/pwm1_max") or 255
    return duty / full if duty <= full else None


def _read_clock(sensor: str, levels: str) -> float | None:
    if (hertz := read_int(sensor)) is not None:
        return float(hertz)
    current = re.search(r"([0-9]{1,5}) ?mhz *\*", read_text(levels) or "", re.IGNORECASE)
    return int(current[1]) * 1e6 if current else None


def _read_slot_link(function: PciFunction, firmware: PcieLink) -> PcieLink:
    """Many cards hold a PCIe switch, behind which the GPU's own link is always at its best."""
    views = [firmware, pcie.read_link(function.path)]
    outermost = None
    for bridge in function.bridges:
        if read_int(f"{bridge}/vendor", 16) != PCI_ID:
            views.append(pcie.read_link_limits(bridge))
            break
        outermost = bridge
    if outermost:
        views.append(pcie.read_link(outermost))
    elif not function.bridges:
        # As in a virtual machine: only the driver's table of link levels knows what the slot allows.
        levels = read_text(f"{function.path}/pp_dpm_pcie") or ""
        best = levels.rpartition("\n")[2]
        lanes = re.search(r"x([0-9]{1,2})\b", best)
        width = pcie.valid_width(int(lanes[1])) if lanes else None
        views.append(PcieLink(max_width=width, max_transfers_per_second=pcie.parse_speed(best)))
    return pcie.narrowest(*views)
