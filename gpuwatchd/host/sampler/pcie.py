"""A card's PCIe link and error counts, as the kernel's PCI core shows them for any vendor."""

import re
from collections.abc import Iterable
from typing import TypeVar

from gpuwatchd.host.attributes import parse_int, present, read_int, read_pairs, read_text
from gpuwatchd.model.telemetry import PcieLink

_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
_AER_TOTALS = {"correctable": "TOTAL_ERR_COR", "nonfatal": "TOTAL_ERR_NONFATAL", "fatal": "TOTAL_ERR_FATAL"}

N = TypeVar("N", int, float)


def read_aer_errors(path: str) -> dict[str, int]:
    return present(
        {
            kind: parse_int(read_pairs(f"{path}/aer_dev_{kind}", " ").get(total))
            for kind, total in _AER_TOTALS.items()
        }
    )


def read_link(path: str) -> PcieLink:
    limits = read_link_limits(path)
    return PcieLink(
        width=valid_width(read_int(f"{path}/current_link_width")),
        max_width=limits.max_width,
        transfers_per_second=parse_speed(read_text(f"{path}/current_link_speed")),
        max_transfers_per_second=limits.max_transfers_per_second,
    )


def read_link_limits(path: str) -> PcieLink:
    return PcieLink(
        max_width=valid_width(read_int(f"{path}/max_link_width")),
        max_transfers_per_second=parse_speed(read_text(f"{path}/max_link_speed")),
    )


def narrowest(*views: PcieLink) -> PcieLink:
    """The least of each figure: a link is no better than its weakest hop or end."""
    width = _least(view.width for view in views)
    speed = _least(view.transfers_per_second for view in views)
    max_width = _least(view.max_width for view in views)
    max_speed = _least(view.max_transfers_per_second for view in views)
    # A hypervisor's emulated slot may claim less than the real link does.
    return PcieLink(
        width=width,
        max_width=max_width and max(max_width, width or 0),
        transfers_per_second=speed,
        max_transfers_per_second=max_speed and max(max_speed, speed or 0),
    )


def valid_width(lanes: int | None) -> int | None:
    return lanes if lanes in _WIDTHS else None


def parse_speed(text: str | None) -> float | None:
    match = re.search(r"([0-9]{1,3}(?:\.[0-9])?) ?GT/s", text or "")
    return float(match[1]) * 1e9 or None if match else None


def _least(values: Iterable[N | None]) -> N | None:
    return min((value for value in values if value is not None), default=None)
