"""Notices for settings that silently slow or break traffic between GPUs, each only where it can matter."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.model.fabric import MemlockLimit, PeerSetup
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


def setup_notices(sample: HostSample, setup: PeerSetup, redirects: Mapping[str, bool]) -> Iterator[Finding]:
    """`redirects` is what root has read of the bridges in this boot."""
    ports = sample.working_ports
    cards = {
        gpu.id: sample.readings.get(gpu.id, Readings())
        for gpu in sample.gpus
        if gpu.state in WORKING and gpu.id in setup.places
    }
    if not setup.needs_isolation:
        devices = [*cards, *({port.pci_address or "" for port in ports} & setup.places.keys())]
        yield from _acs(devices, cards, setup, redirects)
        yield from _iommu(_peers_over_pcie(devices, cards), setup)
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


def _peers_over_pcie(devices: Sequence[str], cards: Mapping[str, Readings]) -> Sequence[str]:
    """The GPUs and adapters in `devices` if any write to each other over PCIe, and otherwise none."""
    own = [cards[address] for address in devices if address in cards]
    # NVLink and XGMI carry all traffic between the cards that have them.
    all_linked = len(own) == len(devices) and all(any(link.up for link in each.links or ()) for each in own)
    return devices if own and len(devices) > 1 and not all_linked else ()


def _acs(
    devices: Sequence[str], cards: Mapping[str, Readings], setup: PeerSetup, redirects: Mapping[str, bool]
) -> Iterator[Finding]:
    # Under different root ports, traffic passes the CPU anyway.
    by_root_port = defaultdict(list)
    for address in devices:
        by_root_port[setup.places[address].bridges[:1]].append(address)
    read, inferred = set(), set()
    for neighbours in by_root_port.values():
        if places := [setup.places[address] for address in _peers_over_pcie(neighbours, cards)]:
            paths = [set(place.bridges) for place in places]
            between = set.union(*paths) - set.intersection(*paths)
            read |= {bridge for bridge in between if redirects.get(bridge)}
            # The kernel gives devices on one switch groups of their own only after turning ACS on.
            if len({place.iommu_group for place in places} - {None}) > 1:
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


def _iommu(addresses: Sequence[str], setup: PeerSetup) -> Iterator[Finding]:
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
