"""What a failure of NVML says about a card, and which card it is about."""

from gpuwatchd.host.nvidia import library
from gpuwatchd.host.nvidia.card import CardReport
from gpuwatchd.host.nvidia.library import NvmlError
from gpuwatchd.host.protocol import SampleRequest
from gpuwatchd.host.sampler.calls import CallHung
from gpuwatchd.model.gpu import Gpu, GpuState

_STATES: dict[int, GpuState] = {
    library.NO_PERMISSION: "no_permission",
    library.INSUFFICIENT_POWER: "init_failed",
    library.IRQ_ISSUE: "init_failed",
    library.GPU_IS_LOST: "lost",
    library.VERSION_MISMATCH: "driver_mismatch",
}
# Without persistence mode, starting eight healthy GPUs can take many times a reading's timeout.
_OPENING_HUNG_TIMEOUTS = 12


def code_of(error: Exception | None) -> int | None:
    return error.code if isinstance(error, NvmlError) else None


def state_without_nvml(error: Exception, gpu: Gpu, request: SampleRequest) -> GpuState:
    """Each card's state when NVML cannot even be opened, which does not say what card is at fault."""
    code = code_of(error)
    if isinstance(error, CallHung):
        still = any(before.id == gpu.id and before.state == "hung" for before in request.known)
        return "hung" if still or error.seconds >= _OPENING_HUNG_TIMEOUTS * request.timeout else "unreadable"
    if code == library.DRIVER_NOT_LOADED:
        # A container without the device files hears the same, while the bus shows the driver bound.
        return "unreadable" if gpu.on_bus else "no_driver"
    if code in (library.NO_PERMISSION, library.VERSION_MISMATCH):
        return _STATES[code]
    return "unreadable"


def state_of_card(error: Exception, *, nvml_works: bool) -> GpuState:
    if isinstance(error, CallHung):
        return "hung"
    code = code_of(error)
    if code == library.UNKNOWN:
        # A container whose cgroup was reloaded hears this of every GPU, and then cannot open NVML again.
        return "lost" if nvml_works else "unreadable"
    return _STATES.get(code or 0, "unreadable")


def place_nameless(reports: list[CardReport], candidates: list[Gpu], known: tuple[Gpu, ...]) -> None:
    """Find the cards behind indices that failed before giving an address, where that is certain."""
    taken = {report.gpu.id for report in reports if report.gpu}
    free = {gpu.id: gpu for gpu in candidates if gpu.id not in taken}
    before = {gpu.index: gpu for gpu in known if gpu.vendor == "nvidia" and gpu.index is not None}
    # A card that left shifts the indices after it.
    same_order = len(before) == len(reports) and all(
        report.index in before and (report.gpu is None or report.gpu.id == before[report.index].id)
        for report in reports
    )
    nameless = [report for report in reports if report.gpu is None]
    if same_order:
        for report in nameless:
            report.gpu = free.get(before[report.index].id, before[report.index])
    elif len(nameless) == len(free):
        # NVML counts in the bus's order.
        for report, address in zip(nameless, sorted(free), strict=True):
            report.gpu = free[address]
