"""A made-up host whose fabric is read from its files and judged by the state machine, with no processes."""

from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.host import machine
from gpuwatchd.host.fabric.peer_setup import read_peer_setup
from gpuwatchd.host.fabric.ports import read_ports
from gpuwatchd.host.inventory import gpu_on_bus
from gpuwatchd.host.pci import BusScanner
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.state import State
from gpuwatchd.state.conditions.evidence import OperatorCleared, Sampled
from gpuwatchd.state.conditions.machine import advance
from tests.support.doubles.sysfs import Sysroot


class FabricHost:
    def __init__(self, folder):
        self.root, self.settings, self.readings = Sysroot(folder), Settings(), {}
        self._state, self._now = State(), 1_800_000_000.0

    def sample(self, after=5):
        """The conditions that hold after the next sample."""
        path, self._now = str(self.root.path), self._now + after
        bus, ports = BusScanner(path).scan(), read_ports(path)
        sample = HostSample(
            taken=self._now,
            gpus=tuple(replace(gpu_on_bus(each), state="ready") for each in bus.gpus),
            readings=self.readings,
            boot_id=machine.boot_id(path),
            uptime_seconds=machine.uptime_seconds(path),
            fabric_ports=ports,
            peer_setup=read_peer_setup(path, bus, ports),
        )
        self.apply(Sampled(sample, self.settings, ()))
        return list(self._state.conditions.values())

    def summaries(self, after=5):
        return [each.summary for each in self.sample(after)]

    def clear(self, *causes):
        self.apply(OperatorCleared(gpus=(), causes=causes, by="ada", reason="meant"))

    def apply(self, evidence):
        self._state = advance(self._state, evidence, self._now, machine.boot_id(str(self.root.path)))
