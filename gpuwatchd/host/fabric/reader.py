"""The sampler's reader of the fabric."""

import math
import time

from gpuwatchd.host.fabric.peer_setup import read_peer_setup
from gpuwatchd.host.fabric.ports import list_adapters, read_ports
from gpuwatchd.host.protocol import SampleRequest, SamplerReport
from gpuwatchd.host.sampler.calls import Call, CallFailed, Calls
from gpuwatchd.model.fabric import FabricPort, PeerSetup
from gpuwatchd.model.telemetry import CollectorStatus

# The set-up seldom changes, and reading it walks the bus and every process.
_SETUP_SECONDS = 60

Reading = Call[tuple[FabricPort, ...]]


class FabricReader:
    """Reads the ports in every sample and the set-up now and then, on a thread of its own."""

    def __init__(self, sysroot: str) -> None:
        self._sysroot = sysroot
        # Not the GPUs' calls: a stuck adapter must not have the sampler replaced.
        self._calls = Calls()
        self._setup: PeerSetup | None = None
        self._setup_due = -math.inf

    def start(self, request: SampleRequest) -> Reading | None:
        """None if there is nothing to read."""
        is_due = bool(request.bus.gpus) and time.monotonic() >= self._setup_due
        if not (is_due or list_adapters(self._sysroot)):
            return None

        def read() -> tuple[FabricPort, ...]:
            ports = read_ports(self._sysroot)
            if is_due:
                self._setup = read_peer_setup(self._sysroot, request.bus, ports)
                self._setup_due = time.monotonic() + _SETUP_SECONDS
            return ports

        return self._calls.start("fabric", read, request.timeout)

    def finish(self, reading: Reading | None, sampled: SamplerReport) -> None:
        failure = None
        try:
            sampled.fabric_ports = reading.result() if reading else ()
        except CallFailed as error:
            failure = str(error)
        sampled.peer_setup = self._setup
        if reading and (failure or sampled.fabric_ports):
            sampled.collectors.append(
                CollectorStatus(name="fabric", duration_seconds=reading.seconds, error=failure)
            )
