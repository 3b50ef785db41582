"""Notices for settings that silently slow or break traffic between GPUs, each only where it can matter."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.model.fabric import FabricPort, MemlockLimit, PeerSetup
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.telemetry import Readings

ACS, IOMMU, MEMLOCK, NVSWITCH = SUBJECTS = ("acs", "iommu", "memlock", "nvswitch")

# NCCL asks for no limit. Distributions' defaults, of 64 KiB to 64 MiB, are what fails.
_LOW_MEMLOCK_BYTES = 1 << 30

_ACS_ADVICE = (
    "Turn ACS off in the firmware, or at every boot with `sudo setpci -s BRIDGE ECAP_ACS+0x6.w=0000` for "
    "each bridge. Leave it on if the host passes devices to virtual machines. Only root can read the "
    "setting, so run `sudo gpuwatchd check --no-probes` afterwards, or to be sure."
)
_IOMMU_ADVICE = (
    "Add `iommu=pt` to the kernel's command line and reboot; if transfers between NVIDIA GPUs still hang or "
    "corrupt data, turn the IOMMU off. `gpuwatchd check --probe multi_gpu` tests them."
)

_Pair = tuple[str, str]


def setup_notices(sample: HostSample, setup: PeerSetup, redirects: Mapping[str, bool]) -> Iterator[Finding]:
    """`redirects` is what root has read of the bridges in this boot."""
    ports = [port for port in sample.fabric_ports or () if port.carries_jobs]
    cards = {
        gpu.id: sample.readings.get(gpu.id, Readings())
        for gpu in sample.gpus
        if gpu.state in WORKING and gpu.id in setup.places
    }
    if not setup.needs_isolation:
        pairs = _pairs_over_pcie(cards, ports, setup)
        yield from _acs(pairs, setup, redirects)
        yield from _iommu(pairs, setup)
    if cards and ports:
        yield from memlock_notices(setup.memlock)
    # From Hopper on the driver reports the fabric's state, which is judged with the GPU's other readings.
    is_unreported = any(each.fabric is None for each in cards.values())
    if setup.nvswitches and is_unreported and setup.fabric_manager_runs is False:
        yield finding(
            "fabric_manager",
            severity="notice",
            subject=NVSWITCH,
            summary="The host has NVSwitches, and no fabric manager is running to set them up",
            evidence=[f"NVSwitches on the bus: {setup.nvswitches}", "no process is named nv-fabricmanager"],
        )


def memlock_notices(limits: Sequence[MemlockLimit]) -> Iterator[Finding]:
    evidence = [
        f"{each.origin}: {each.limit_bytes >> 10} KiB"
        for each in limits
        if each.limit_bytes is not None and each.limit_bytes < _LOW_MEMLOCK_BYTES
    ]
    if evidence:
        summary = "Jobs may lock too little memory to use InfiniBand or RoCE"
        yield finding("memlock_limit", severity="notice", subject=MEMLOCK, summary=summary, evidence=evidence)


def _pairs_over_pcie(
    cards: Mapping[str, Readings], ports: Sequence[FabricPort], setup: PeerSetup
) -> list[_Pair]:
    """The devices that write to each other's memory over PCIe, and not over NVLink or XGMI."""
    linked = {card for card, readings in cards.items() if any(link.up for link in readings.links or ())}
    adapters = sorted({port.pci_address or "" for port in ports} & setup.places.keys())
    between_cards = [pair for pair in itertools.combinations(cards, 2) if not linked.issuperset(pair)]
    return [*between_cards, *itertools.product(cards, adapters)]


def _acs(pairs: Sequence[_Pair], setup: PeerSetup, redirects: Mapping[str, bool]) -> Iterator[Finding]:
    read, inferred = set(), set()
    for pair in pairs:
        one, other = (setup.places[address] for address in pair)
        # Under different root ports, their traffic passes the CPU anyway.
        if not set(one.bridges) & set(other.bridges):
            continue
        between = set(one.bridges) ^ set(other.bridges)
        read |= {bridge for bridge in between if redirects.get(bridge)}
        # The kernel gives devices on one switch groups of their own only after turning ACS on.
        if one.iommu_group and other.iommu_group and one.iommu_group != other.iommu_group:
            inferred |= between - redirects.keys()
    if read:
        summary = "ACS sends traffic between devices on one PCIe switch through the CPU"
        evidence = f"redirecting: {', '.join(sorted(read))}"
    elif inferred:
        summary = (
            "ACS was on at boot, and may send traffic between devices on one PCIe switch through the CPU"
        )
        evidence = f"judging by the IOMMU's groups: {', '.join(sorted(inferred))}"
    else:
        return
    yield _peer_notice(ACS, summary, evidence, _ACS_ADVICE)


def _iommu(pairs: Sequence[_Pair], setup: PeerSetup) -> Iterator[Finding]:
    addresses = {address for pair in pairs for address in pair}
    if translated := sorted(a for a in addresses if (setup.places[a].iommu_mode or "").startswith("DMA")):
        summary = "The IOMMU translates traffic between GPUs, which can slow it down or make it hang"
        yield _peer_notice(IOMMU, summary, f"not passed through: {', '.join(translated)}", _IOMMU_ADVICE)


def _peer_notice(subject: str, summary: str, evidence: str, advice: str) -> Finding:
    return finding(
        "peer_access_failed",
        severity="notice",
        subject=subject,
        summary=summary,
        evidence=[evidence],
        advice=advice,
    )
