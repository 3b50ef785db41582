"""What `torchrun` or `srun` has told this process about the job."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from gpuwatchd.cluster.fleet.hostlist import MAX_HOSTS, expand
from gpuwatchd.model.errors import UsageError

# Below the ports that the kernel hands out, and those of Kubernetes' node ports.
_FIRST_PORT, _PORTS = 21000, 8000
_HOW = "start it once on each node, with `srun --ntasks-per-node=1` or `torchrun --nproc-per-node=1`"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This node's place in the job, and where the nodes meet."""

    rank: int
    size: int
    host: str
    master: str
    port: int
    # torchrun already serves a store at that address, and otherwise rank 0 must.
    serves_store: bool
    # Keeps the keys apart from those of torchrun, and of an earlier attempt.
    prefix: str
    # The job's nodes in Slurm's order, if Slurm lists one for each rank.
    hosts: tuple[str, ...]
    # Whether the launcher started more than one of us on this node.
    shares_node: bool


def read_launch(variables: Mapping[str, str]) -> Launch:
    under_srun = "RANK" not in variables and "SLURM_STEP_NUM_TASKS" in variables
    if not under_srun and "RANK" not in variables:
        raise UsageError(f"no launcher has set RANK; {_HOW}")
    rank_name, size_name = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if under_srun else ("RANK", "WORLD_SIZE")
    size = _number(variables, size_name, 1, MAX_HOSTS)
    if size == 1:
        raise UsageError(
            "the job has one node, and a pair needs two; on one, `check --probe multi_gpu` does it"
        )
    rank = _number(variables, rank_name, 0, size - 1)
    listed = re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", variables.get("SLURM_STEP_NODELIST", ""))
    hosts = tuple(host for pattern in listed for host in expand(pattern))
    master = variables.get("MASTER_ADDR", "").strip() or (hosts[0] if under_srun and hosts else "")
    if not master or not master.isprintable():
        raise UsageError("MASTER_ADDR names no host; set it to the address of rank 0's node")
    if under_srun and "MASTER_PORT" not in variables:
        job, step = (_number(variables, name, 0, 1 << 32) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = _FIRST_PORT + (97 * job + step) % _PORTS
    else:
        port = _number(variables, "MASTER_PORT", 1, 65535)
    return Launch(
        rank=rank,
        size=size,
        host=variables.get("SLURMD_NODENAME") or socket.gethostname(),
        master=master.strip("[]"),
        port=port,
        serves_store=rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        prefix=f"gpuwatchd-netcheck/{variables.get('TORCHELASTIC_RESTART_COUNT', '0')}",
        hosts=hosts if len(hosts) == size else (),
        shares_node=0 < len(hosts) < size if under_srun else variables.get("LOCAL_WORLD_SIZE", "1") != "1",
    )


def absent_hosts(launch: Launch, arrived: Mapping[int, str]) -> dict[int, str]:
    """By rank, the names of the nodes that never arrived, as far as Slurm's list gives them away."""
    absent = [rank for rank in range(launch.size) if rank not in arrived]
    if launch.hosts and all(launch.hosts[rank] == host for rank, host in arrived.items()):
        return {rank: launch.hosts[rank] for rank in absent}
    # torchrun may number the nodes in another order.
    missing = sorted(set(launch.hosts) - set(arrived.values()))
    if len(missing) != len(absent):
        return {}
    return dict.fromkeys(absent, missing[0] if len(missing) == 1 else f"one of {', '.join(missing[:8])}")


def _number(variables: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    text = variables.get(name, "").strip()
    if not (re.fullmatch(r"[0-9]{1,10}", text) and lowest <= int(text) <= highest):
        raise UsageError(f"{name} is {text!r:.40}, and not a number from {lowest} to {highest}; {_HOW}")
    return int(text)
