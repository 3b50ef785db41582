"""An NVIDIA GPU's temperatures and their limits."""

from gpuwatchd.host.nvidia.device import Device
from gpuwatchd.model.telemetry import Temperature

# The numbers below are nvml.h's.
MEMORY_TEMPERATURE_FIELD = 82
_SHUTDOWN_LIMIT, _SLOWDOWN_LIMIT, _MEMORY_LIMIT = 0, 1, 2
_SLOWDOWN_MARGIN_FIELD, _SHUTDOWN_MARGIN_FIELD = 194, 193
# Anything else is a sentinel, or a margin given in a limit's place.
_LIMITS_CELSIUS = range(50, 200)


def read_temperatures(device: Device, memory_celsius: int | None) -> tuple[Temperature, ...]:
    found = []
    celsius = device.count("TemperatureV|Temperature", 0)
    if celsius and celsius < _LIMITS_CELSIUS.stop:
        slowdown, shutdown = _limit(device, _SLOWDOWN_LIMIT), _limit(device, _SHUTDOWN_LIMIT)
        if slowdown is None and shutdown is None:
            slowdown, shutdown = _limits_from_margins(device, celsius)
        found.append(
            Temperature(sensor="gpu", celsius=celsius, slowdown_celsius=slowdown, shutdown_celsius=shutdown)
        )
    if memory_celsius and memory_celsius < _LIMITS_CELSIUS.stop:
        slowdown = _limit(device, _MEMORY_LIMIT)
        found.append(Temperature(sensor="mem", celsius=memory_celsius, slowdown_celsius=slowdown))
    return tuple(found)


def _limit(device: Device, which: int) -> float | None:
    return _plausible(device.count("TemperatureThreshold", which))


def _limits_from_margins(device: Device, celsius: int) -> tuple[float | None, float | None]:
    """From Ada on, a GPU tells the degrees that it has left (T.Limit), and at how many it acts.

    The margin is that of whichever sensor is nearest its limit, so hot memory lowers these.
    """
    margin = device.get("MarginTemperature")
    if margin is None:
        return None, None
    fields = (_SLOWDOWN_MARGIN_FIELD, _SHUTDOWN_MARGIN_FIELD)
    acts_at = device.signed_fields(*fields)
    slowdown, shutdown = (
        _plausible(celsius + margin - acts_at[field]) if field in acts_at else None for field in fields
    )
    return slowdown, shutdown


def _plausible(celsius: int | None) -> float | None:
    return float(celsius) if celsius is not None and celsius in _LIMITS_CELSIUS else None
