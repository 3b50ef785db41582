"""What the daemon and its sampler say to each other, as one JSON object a line, and who answers."""

from abc import abstractmethod
from typing import Protocol

from msgspec import Struct

from gpuwatchd.host.pci import Bus, PciFunction
from gpuwatchd.host.sampler.calls import Calls
from gpuwatchd.model.activity import Activity, GpuProcess
from gpuwatchd.model.fabric import FabricPort, PeerSetup
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.telemetry import CollectorStatus, Readings, XidEvent

# The sampler's limit for reading a GPU's activity.
ACTIVITY_SECONDS = 0.4
# A sample's longest time, in timeouts: two to open NVML, one for the GPUs and two for everything else.
SAMPLE_TIMEOUTS = 5


class SampleRequest(Struct, frozen=True, kw_only=True, tag=True):
    """A request to list and read every GPU."""

    bus: Bus
    # The previous sample's cards, which name a GPU that no longer says who it is.
    known: tuple[Gpu, ...]
    exclude: frozenset[str]
    timeout: float
    # Time beyond SAMPLE_TIMEOUTS for a driver that may have to start its GPUs first.
    extra_start_seconds: float = 0.0
    # Read anew even the counters that are too costly for every sample.
    recount: bool = False


class SamplerReport(Struct, kw_only=True):
    """The answer to a SampleRequest, from one vendor or from all. Most fields go into a HostSample."""

    gpus: list[Gpu] = []
    gpu_signs: list[str] = []
    lost_without_address: list[str] = []
    maybe_lost: list[str | None] = []
    cuda_version: str | None = None
    readings: dict[str, Readings] = {}
    processes: dict[str, tuple[GpuProcess, ...]] = {}
    collectors: list[CollectorStatus] = []
    xid_events: list[XidEvent] = []
    fabric_ports: tuple[FabricPort, ...] | None = None
    peer_setup: PeerSetup | None = None
    # The vendor library on disk is no longer the one loaded, so only a new sampler sees what a new job would.
    outdated: bool = False
    # Some calls have not returned, and ending the sampler would end them.
    stuck_but_killable: bool = False


class ActivityRequest(Struct, frozen=True, kw_only=True, tag=True):
    """A request to tell who is using one GPU now."""

    gpu: Gpu
    function: PciFunction | None
    timeout: float


class SmiRequest(Struct, frozen=True, kw_only=True, tag=True):
    """A request for readings from a vendor's second library, such as pyrsmi."""

    vendor: str
    # By PCI address, the fields of Readings that sysfs did not give.
    missing: dict[str, tuple[str, ...]]
    # Opening the library wakes every GPU.
    may_open: bool
    timeout: float


class SmiCard(Struct, frozen=True, kw_only=True):
    """What the second library says of one card."""

    name: str | None
    readings: Readings


class SmiAnswer(Struct, frozen=True, kw_only=True):
    """The answer to an SmiRequest, by PCI address."""

    cards: dict[str, SmiCard] = {}
    error: str | None = None


Request = SampleRequest | ActivityRequest | SmiRequest


class Question(Struct, frozen=True):
    """A request, with the number that its answer will carry."""

    number: int
    request: Request


class Source(Protocol):
    """The sampler's reader of one vendor's GPUs. Subclass it to inherit the defaults."""

    # Whatever may block in the driver goes through these, so that the sampler can report a stuck call.
    calls: Calls
    # Whether `sample` returns within SAMPLE_TIMEOUTS by itself. If not, the sampler gives it a deadline.
    keeps_own_deadlines: bool = False

    @abstractmethod
    def sample(self, request: SampleRequest) -> SamplerReport:
        """List and read this vendor's GPUs. A card that it leaves out is described from the bus alone."""

    @abstractmethod
    def activity(self, request: ActivityRequest) -> Activity:
        """Who uses one GPU now. The sampler gives it a deadline."""

    def is_outdated(self, gpus: list[Gpu]) -> bool:
        """Whether only a new sampler would read `gpus`, the result of the latest sample, correctly."""
        return False

    def read_supplement(self, request: SmiRequest) -> SmiAnswer:
        """Answer the vendor's `Supplement`, within the request's timeout."""
        return SmiAnswer()

    def close(self, timeout: float) -> None:
        """Release the driver, as the sampler exits."""
        return
