"""A GPU's NVLinks."""

import math
import time

from gpuwatchd.host.nvidia.device import Device
from gpuwatchd.model.telemetry import Link

_MAX_LINKS = 36
_ERROR_COUNTERS = {"replay": 0, "recovery": 1, "crc_flit": 2, "crc_data": 3}
# Four calls for each link outnumber all of a GPU's other readings together.
_RECOUNT_SECONDS = 60.0


class NvLinkReader:
    """Reads one card's NVLinks: their states every time, and their error counts once a minute."""

    def __init__(self) -> None:
        self._errors: dict[int, dict[str, int]] = {}
        self._counted = -math.inf

    def read(self, device: Device) -> tuple[Link, ...] | None:
        if time.monotonic() - self._counted >= _RECOUNT_SECONDS:
            self._errors, self._counted = {}, time.monotonic()
        links = []
        for number in range(_MAX_LINKS):
            # 0 is down, 1 is up, and 2 is asleep to save power.
            state = device.count("NvLinkState", number)
            if state is None:
                break
            if not state:
                self._errors.pop(number, None)
            elif number not in self._errors:
                self._errors[number] = _count_errors(device, number)
            links.append(
                Link(kind="nvlink", name=str(number), up=state != 0, errors=self._errors.get(number, {}))
            )
        # Some of the links would pass for all of them.
        return None if device.out_of_time else tuple(links) or None


def _count_errors(device: Device, link: int) -> dict[str, int]:
    """All of the counters that the link has or none, since their sum must never seem to fall."""
    errors = {}
    for kind, counter in _ERROR_COUNTERS.items():
        count = device.count("NvLinkErrorCounter", link, counter)
        if count is not None:
            errors[kind] = count
        elif not device.lacks("NvLinkErrorCounter", link, counter):
            return {}
    return errors
