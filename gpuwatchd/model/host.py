"""One sample of the machine."""

from msgspec import Struct

from gpuwatchd.model.activity import GpuProcess
from gpuwatchd.model.fabric import FabricPort, PeerSetup
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.telemetry import CollectorStatus, Readings, XidEvent


class HostSample(Struct, frozen=True, kw_only=True):
    """The machine's GPUs, with their readings and users, at one moment."""

    # Unix time.
    taken: float
    # Every GPU that the bus or a vendor interface shows, unmanaged ones included, by id.
    gpus: tuple[Gpu, ...] = ()
    # Why there may be GPUs although none is listed, such as a loaded driver that does not answer.
    gpu_signs: tuple[str, ...] = ()
    # What the driver said of each GPU that it has lost and that cannot be matched to an address.
    lost_without_address: tuple[str, ...] = ()
    # The GPUs that count as lost only on an error that does not say so. None is for those without address.
    maybe_lost: tuple[str | None, ...] = ()
    # By card: a value that changes whenever a driver is bound to it anew.
    driver_bindings: dict[str, str] = {}
    boot_id: str | None = None
    uptime_seconds: float | None = None
    kernel_release: str | None = None
    # The address of a GPU, or of a bridge that leads to that GPU alone, and the GPU's id.
    pci_paths: dict[str, str] = {}
    # The newest CUDA that the NVIDIA driver supports, such as "12.4".
    cuda_version: str | None = None
    # By GPU id. A GPU that could not be read, or is asleep, has no entry.
    readings: dict[str, Readings] = {}
    # By GPU id. A GPU whose users cannot be told has no entry.
    processes: dict[str, tuple[GpuProcess, ...]] = {}
    collectors: tuple[CollectorStatus, ...] = ()
    # Those that NVML reported since the previous sample.
    xid_events: tuple[XidEvent, ...] = ()
    # Both are None if they could not be read.
    fabric_ports: tuple[FabricPort, ...] | None = None
    peer_setup: PeerSetup | None = None

    @property
    def working_ports(self) -> list[FabricPort]:
        """The ports that are up and carry jobs' traffic."""
        return [port for port in self.fabric_ports or () if port.carries_jobs]

    @property
    def physical_ports(self) -> tuple[FabricPort, ...]:
        """The ports without virtual functions, which come and go with pods and only mirror their adapter."""
        return tuple(port for port in self.fabric_ports or () if port.role != "virtual")
