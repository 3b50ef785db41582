"""InfiniBand and RoCE ports as Prometheus metrics."""

from collections.abc import Iterator, Sequence

from gpuwatchd.export.metrics.families import Family, family
from gpuwatchd.model.fabric import FabricPort

_PORT = ("device", "port")


def fabric_families(ports: Sequence[FabricPort]) -> Iterator[Family]:
    shown = [((port.device, port.port), port) for port in ports]
    yield family(
        "fabric_port_up",
        "1 while the InfiniBand or RoCE port is active.",
        _PORT,
        ((labels, port.up) for labels, port in shown if port.state),
    )
    yield family(
        "fabric_port_rate_bytes_per_second",
        "The rate of an active port's link.",
        _PORT,
        ((labels, port.rate_bytes_per_second) for labels, port in shown),
    )
    yield family(
        "fabric_port_errors_total",
        "The port's link errors, outages, discards and timeouts together.",
        _PORT,
        ((labels, sum(port.errors.values())) for labels, port in shown if port.errors),
    )
