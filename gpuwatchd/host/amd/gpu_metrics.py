"""The binary table that an AMD GPU's firmware keeps, for what has no file of its own."""

from typing import NamedTuple

from msgspec import Struct

from gpuwatchd.host.attributes import read_bytes
from gpuwatchd.host.sampler.pcie import valid_width
from gpuwatchd.model.telemetry import Link, PcieLink

_JOULES_PER_COUNT = 2.0**-16
# The firmware of Radeon cards and the MI100 counts energy in 32 bits, which last four minutes at 270 W.
_ENERGY_WRAP = 2**32
_THROTTLE_BITS = {"power_cap": 0xFF, "current_limit": 0xFF << 16, "thermal": 0xFFFF << 32}
# The counters of time spent throttled: PROCHOT, power, then the heat of socket, regulators and memory.
_RESIDENCY_REASONS = ("hardware_thermal", "power_cap", "thermal", "thermal", "thermal")
_XGMI_PORTS = 8


class _Offsets(NamedTuple):
    energy: int
    # The link's speed follows its width.
    link_width: int
    throttle: int | None = None
    residencies: int | None = None
    xgmi_status: int | None = None


# By format and content revision. Other versions have other layouts and are skipped.
_LAYOUTS = {
    (1, 3): _Offsets(energy=24, link_width=74, throttle=112),
    (1, 4): _Offsets(energy=24, link_width=48),
    (1, 5): _Offsets(energy=88, link_width=112),
    (1, 6): _Offsets(energy=16, link_width=60, residencies=36),
    (1, 7): _Offsets(energy=24, link_width=68, residencies=44, xgmi_status=264),
    (1, 8): _Offsets(energy=24, link_width=68, residencies=44, xgmi_status=264),
}


class GpuMetrics(Struct, frozen=True, kw_only=True):
    """The readings taken from one card's gpu_metrics table."""

    energy_joules: float | None = None
    pcie: PcieLink = PcieLink()
    throttle_reasons: dict[str, bool] = {}
    xgmi_links: tuple[Link, ...] = ()


class GpuMetricsReader:
    """Reads one card's table, and remembers the counters that mean something only as differences."""

    def __init__(self) -> None:
        self._residencies: list[int | None] = [None] * len(_RESIDENCY_REASONS)
        self._last_energy = self._carried_energy = 0

    def read(self, device: str) -> GpuMetrics:
        try:
            table = read_bytes(f"{device}/gpu_metrics")
        except OSError:
            return GpuMetrics()
        offsets = _LAYOUTS.get((table[2], table[3])) if len(table) >= 4 else None
        if offsets is None:
            return GpuMetrics()
        table = table[: int.from_bytes(table[:2], "little")]
        energy, speed = _field(table, offsets.energy, 8), _field(table, offsets.link_width + 2, 2)
        return GpuMetrics(
            energy_joules=self._unwrapped(energy) * _JOULES_PER_COUNT if energy else None,
            pcie=PcieLink(
                width=valid_width(_field(table, offsets.link_width, 2)),
                # In tenths of a GT/s. Anything slower than the first generation is not a speed.
                transfers_per_second=speed * 1e8 if speed and speed >= 25 else None,
            ),
            throttle_reasons=self._throttle_reasons(table, offsets),
            xgmi_links=() if offsets.xgmi_status is None else _xgmi_links(table, offsets.xgmi_status),
        )

    def _unwrapped(self, energy: int) -> int:
        if energy < self._last_energy:
            wrapped = energy + _ENERGY_WRAP // 2 < self._last_energy < _ENERGY_WRAP
            self._carried_energy = self._carried_energy + _ENERGY_WRAP if wrapped else 0
        self._last_energy = energy
        return self._carried_energy + energy

    def _throttle_reasons(self, table: bytes, offsets: _Offsets) -> dict[str, bool]:
        if offsets.residencies is None:
            mask = _field(table, offsets.throttle, 8)
            return {} if mask is None else {name: bool(mask & bits) for name, bits in _THROTTLE_BITS.items()}
        counts = [_field(table, offsets.residencies + 4 * each, 4) for each in range(len(_RESIDENCY_REASONS))]
        earlier, self._residencies = self._residencies, counts
        reasons: dict[str, bool] = {}
        # Each on its own: in a sum, a counter that appears or wraps would pass for throttling, or hide it.
        for reason, before, now in zip(_RESIDENCY_REASONS, earlier, counts, strict=True):
            if before is not None and now is not None:
                reasons[reason] = reasons.get(reason, False) or now > before
        return reasons


def _xgmi_links(table: bytes, offset: int) -> tuple[Link, ...]:
    states = enumerate(_field(table, offset + 2 * port, 2) for port in range(_XGMI_PORTS))
    return tuple(
        Link(kind="xgmi", name=str(port), up=state == 1) for port, state in states if state in (0, 1)
    )


def _field(table: bytes, offset: int | None, size: int) -> int | None:
    data = b"" if offset is None else table[offset : offset + size]
    return None if len(data) < size or data == b"\xff" * size else int.from_bytes(data, "little")
