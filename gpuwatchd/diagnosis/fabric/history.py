"""What the checks of the fabric remember from one sample to the next."""

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.diagnosis.telemetry.trend import Counter
from gpuwatchd.model.timestamps import Timestamp


class PortHistory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A port that has been up."""

    name: str
    up: bool = True
    # Remembered, because the default route goes down with its port.
    management: bool = False
    rate: float = 0.0
    best_rate: float = 0.0
    # An operator has accepted `best_rate`, whatever its neighbours have.
    accepted: bool = False
    counters: dict[str, Counter] = {}
    # When its errors were last over a limit, and by how much.
    erred: Timestamp | None = None
    errors: tuple[str, ...] = ()


class FabricHistory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The history of every port. It outlives a reboot, which is when ports most often stay down."""

    boot_id: str | None = None
    # By PCI address and port number, since the kernel renames adapters when one is missing.
    ports: dict[str, PortHistory] = {}
    # By bridge: what root last read of its ACS in this boot.
    redirects: dict[str, bool] = {}

    def without_counts(self) -> "FabricHistory":
        """This history, with its counts of errors and outages started afresh."""
        ports = {key: replace(each, counters={}, erred=None, errors=()) for key, each in self.ports.items()}
        return replace(self, ports=ports)

    def accepting(self, key: str) -> "FabricHistory":
        """This history, with one port's present state and rate as its normal ones."""
        ports = dict(self.ports)
        if (port := ports.pop(key, None)) and port.up:
            ports[key] = PortHistory(name=port.name, best_rate=port.rate, accepted=True)
        return replace(self, ports=ports)
