"""Whether an environment's user may open the GPUs' device files."""

import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote
from typing import Literal

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.host.vendors import all_vendors, vendor_named
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import Account, DeviceNode, HostStack
from gpuwatchd.stack.checks.context import StackContext, managed_gpus

# "policy" is a refusal that the file's mode does not explain: a device cgroup or a security module.
Refusal = Literal["mode", "policy"]

_READ_WRITE = stat.S_IROTH | stat.S_IWOTH


def host_permission_findings(host: HostStack, sample: HostSample) -> Iterator[Finding]:
    """Report device files that only root may open: workers that run as root pass, but users' jobs fail."""
    needed = {path for gpu in managed_gpus(sample) for path in _paths_of(gpu)}
    closed = [node for node in host.nodes if node.path in needed and _is_for_root_alone(node)]
    if closed:
        yield finding(
            "device_permission",
            severity="notice",
            summary="Only root may open the GPU's device files",
            evidence=map(_describe, closed),
            advice=f"Unless all jobs run as root: {_open_up(closed)}",
        )


def permission_findings(context: StackContext) -> Iterator[Finding]:
    account = context.inspection.account
    if account is None:
        return
    refused = _refused_nodes(context, account)
    # A torch that can drive no GPU here is reported elsewhere; its replacement will need these files.
    gpus = context.driven_gpus or context.gpus
    blockers = {gpu: _blockers(gpu, context, refused) for gpu in gpus}
    shut_out: defaultdict[Refusal, list[Gpu]] = defaultdict(list)
    for gpu, nodes in blockers.items():
        if nodes:
            shut_out["mode" if any(refused[node] == "mode" for node in nodes) else "policy"].append(gpu)
    user = account.name or f"uid {account.uid}"
    for refusal, affected in shut_out.items():
        nodes = list(dict.fromkeys(node for gpu in affected for node in blockers[gpu]))
        # A scheduler gives each job some of the GPUs in just this way.
        allotted = refusal == "policy" and _keeps_a_gpu(context, nodes)
        yield from context.report(
            "device_permission",
            "notice" if allotted else "warning",
            f"{user} may not open {', '.join(node.path for node in nodes)}",
            subject=refusal,
            gpus=affected,
            evidence=[*map(_describe, nodes), f"{user} is in groups {', '.join(map(str, account.gids))}"],
            advice=_advice(context, account, [node for node in nodes if refused[node] == "mode"]),
        )


def _refused_nodes(context: StackContext, account: Account) -> dict[DeviceNode, Refusal]:
    refused: dict[DeviceNode, Refusal] = {}
    for node in _nodes_in_view(context):
        if node.accessible is False:
            refused[node] = "policy" if _mode_allows(node, account) else "mode"
        elif node.accessible is None and not (node.has_acl or _mode_allows(node, account)):
            refused[node] = "mode"
    return refused


def _nodes_in_view(context: StackContext) -> Sequence[DeviceNode]:
    """The environment's device files or, under a sysroot, the host's, judged only by mode and ownership."""
    own = context.inspection.nodes or ()
    if context.host.own_root or (own and context.environment.kind == "command"):
        return own
    return [replace(node, accessible=None) for node in context.host.nodes]


def _blockers(gpu: Gpu, context: StackContext, refused: Iterable[DeviceNode]) -> list[DeviceNode]:
    blockers = [node for node in refused if node.path in _paths_of(gpu)]
    if per_card := vendor_named(gpu.vendor).nodes.per_card:
        # Which file belongs to which card is unknown here, so report only if fewer are open than there are
        # cards.
        closed = [node for node in refused if re.fullmatch(per_card, node.path)]
        present = sum(bool(re.fullmatch(per_card, node.path)) for node in _nodes_in_view(context))
        cards = {each.pci_address for each in context.gpus if each.vendor == gpu.vendor}
        if present - len(closed) < len(cards):
            blockers += closed
    return blockers


def _keeps_a_gpu(context: StackContext, refused: Sequence[DeviceNode]) -> bool:
    shared = {path for vendor in all_vendors() for path in vendor.nodes.shared}
    left = (node for node in _nodes_in_view(context) if node.accessible and node.path not in shared)
    return any(left) and not any(node.path in shared for node in refused)


def _paths_of(gpu: Gpu) -> Sequence[str]:
    return vendor_named(gpu.vendor).nodes_of(gpu)


def _mode_allows(node: DeviceNode, account: Account) -> bool:
    shift = 6 if account.uid == node.uid else 3 if node.gid in account.gids else 0
    return account.uid == 0 or node.mode >> shift & _READ_WRITE == _READ_WRITE


def _has_joinable_group(node: DeviceNode) -> bool:
    return node.gid != 0 and node.mode >> 3 & _READ_WRITE == _READ_WRITE


def _is_for_root_alone(node: DeviceNode) -> bool:
    return node.uid == 0 and not (node.mode & _READ_WRITE or node.has_acl or _has_joinable_group(node))


def _advice(context: StackContext, account: Account, nodes: Sequence[DeviceNode]) -> str:
    if not nodes:
        return (
            "The modes allow it, so a device cgroup or a security module refuses. Ask Slurm for the GPU "
            "(`--gres=gpu:N`), give a container the files with `--device` rather than as a volume, or add "
            "DeviceAllow= to the service; under SELinux, run `setsebool -P container_use_devices 1`."
        )
    joinable = [node for node in nodes if _has_joinable_group(node)]
    steps = []
    if joinable:
        # A container may have another name, or none, for the host's group.
        host_names = {node.gid: node.group for node in context.host.nodes}
        groups = {node.gid: host_names.get(node.gid) or node.group or str(node.gid) for node in joinable}
        user = quote(account.name) if account.name else "USER"
        steps.append(
            f"Join the group: `sudo usermod -aG {','.join(groups.values())} {user}`, then log in again or "
            "restart the service."
        )
        if context.environment.kind == "command":
            options = " ".join(f"--group-add={gid}" for gid in groups)
            steps.append(f"For a container, add `{options}` to its command instead.")
    if closed := [node for node in nodes if node not in joinable]:
        steps.append(_open_up(closed))
    return " ".join(steps)


def _open_up(nodes: Sequence[DeviceNode]) -> str:
    steps = []
    for vendor in all_vendors():
        own = [node.path for node in nodes if re.fullmatch("|".join(vendor.nodes.patterns), node.path)]
        if own:
            steps.append(vendor.nodes.permission_advice.format(paths=" ".join(own)))
    return " ".join(steps)


def _describe(node: DeviceNode) -> str:
    group = f"{node.group} ({node.gid})" if node.group else node.gid
    return f"{node.path} has mode {node.mode:04o}, owner {node.uid} and group {group}"
