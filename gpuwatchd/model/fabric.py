"""InfiniBand and RoCE ports, and the host's set-up for traffic between GPUs."""

from typing import Literal

from msgspec import Struct

# Only "compute" ports are judged. An Ethernet port is for "management" while it carries the default route.
PortRole = Literal["compute", "management", "virtual"]


class FabricPort(Struct, frozen=True, kw_only=True):
    """One port of an RDMA adapter."""

    device: str
    port: int
    role: PortRole = "compute"
    # The kernel's words, in lower case: "active", "init" or "down"; "linkup", "polling" or "disabled".
    state: str | None = None
    physical_state: str | None = None
    link_layer: str | None = None
    # None unless it is up, since the kernel makes up a rate for a port with no link.
    rate_bytes_per_second: float | None = None
    # Counts by the kernel's name for them.
    errors: dict[str, int] = {}
    board: str | None = None
    firmware: str | None = None
    pci_address: str | None = None

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def up(self) -> bool:
        # In "active_defer" the link is retraining, and is kept.
        return self.state in ("active", "active_defer")

    @property
    def link(self) -> str:
        """Its rate while it is up, and otherwise its state."""
        return gigabits(self.rate_bytes_per_second) if self.rate_bytes_per_second else self.state or "unknown"

    @property
    def carries_jobs(self) -> bool:
        return self.up and self.role == "compute"


class PciPlace(Struct, frozen=True, kw_only=True):
    """Where a GPU or an adapter sits on the bus, and what the IOMMU does with it."""

    # Addresses, from the root port down.
    bridges: tuple[str, ...] = ()
    iommu_group: str | None = None
    # The kernel's type of the group: "DMA" or "DMA-FQ" if it translates, "identity" if it passes through.
    iommu_mode: str | None = None


class MemlockLimit(Struct, frozen=True):
    """How much memory a job may lock, and what sets that."""

    origin: str
    # None for no limit.
    limit_bytes: int | None


class PeerSetup(Struct, frozen=True, kw_only=True):
    """The settings of a host that traffic between GPUs depends on."""

    # A virtual machine needs ACS and the IOMMU as they are, and so does an Arm server.
    needs_isolation: bool = False
    # By PCI address.
    places: dict[str, PciPlace] = {}
    # By bridge: whether its ACS redirects traffic between peers. Only root can read that.
    redirects: dict[str, bool] = {}
    memlock: tuple[MemlockLimit, ...] = ()
    nvswitches: int = 0
    # None if the host's processes cannot be seen.
    fabric_manager_runs: bool | None = None


def gigabits(bytes_per_second: float) -> str:
    """A port's rate as adapters are sold: "400 Gb/s"."""
    return f"{bytes_per_second * 8 / 1e9:g} Gb/s"
