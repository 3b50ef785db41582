"""Decides which kernel log messages raise a condition, on which GPU, and what clears it."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.diagnosis.logs import KernelFinding
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu

# Any user's container with the wrong library makes the kernel log these. Our own readings decide them.
_DECIDED_BY_READINGS = ("driver_library_mismatch", "driver_not_loaded")


def located(found: KernelFinding, gpus: Sequence[Gpu]) -> KernelFinding:
    """Assign a GPU message that names no address to the machine's card, if there is only one."""
    cards = {gpu.pci_address for gpu in gpus if gpu.vendor != "cpu"}
    if found.gpu is None and len(cards) == 1 and found.blame != "host":
        return replace(found, gpu=cards.pop())
    return found


def lasting(found: KernelFinding, gpus: Sequence[Gpu]) -> KernelFinding | None:
    """The condition that `found` raises, if it raises one."""
    cleared_by = catalogue()[found.cause].cleared_by
    harmless = found.severity == "notice" and "quiet" not in cleared_by
    if found.user_fault or harmless or "event" in cleared_by or found.cause in _DECIDED_BY_READINGS:
        return None
    managed = {gpu.pci_address for gpu in gpus if gpu.state != "unmanaged" and gpu.vendor != "cpu"}
    if found.gpu in managed:
        return found
    if found.gpu is not None or not managed:
        return None
    # It would count against every GPU, and only one of them is at fault.
    return replace(found, severity="warning") if found.severity == "critical" else found


def clearing_of(found: Finding) -> tuple[str, ...]:
    cleared_by: list[str] = [*catalogue()[found.cause].cleared_by]
    if "reading" in cleared_by:
        # Some GPUs lack the reading that would clear it, and the condition would then never end.
        cleared_by += ["reboot"] if found.severity == "critical" else ["reboot", "quiet"]
    return tuple(dict.fromkeys(cleared_by))
