"""What the page and the terminal both say about the GPUs, their users and the network ports."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gpuwatchd.model.ages import terse_age
from gpuwatchd.model.fabric import FabricPort
from gpuwatchd.model.findings import HEALTH_STATES
from gpuwatchd.model.records import Affected
from gpuwatchd.model.status import GpuStatus

IN_USE = "in use, no fault seen"
_HOLDERS_NAMED = 3
_PIDS_NAMED = 4


def health_counts(gpus: Sequence[GpuStatus]) -> str:
    """How many GPUs are in each state, worst first, as in "1 failed, 7 healthy"."""
    counts = Counter(gpu.health for gpu in gpus if not gpu.in_use)
    parts = [f"{counts[health]} {health}" for health in reversed(HEALTH_STATES) if counts[health]]
    if in_use := sum(gpu.in_use for gpu in gpus):
        parts.append(f"{in_use} in use with no fault seen")
    return ", ".join(parts)


def held_by(gpu: GpuStatus, now: float) -> str:
    """Who holds a GPU, as in "ada, bob; idle 3h"."""
    processes = (each for each in gpu.processes or () if not (each.worker_tag or each.graphics))
    names = list(dict.fromkeys(each.user or f"process {each.pid}" for each in processes))
    more = f" and {len(names) - _HOLDERS_NAMED} more" if len(names) > _HOLDERS_NAMED else ""
    idle = f"; idle {terse_age(now - gpu.idle_since)}" if names and gpu.idle_since is not None else ""
    return ", ".join(names[:_HOLDERS_NAMED]) + more + idle


def ways_to_verify(gpus: Iterable[GpuStatus]) -> list[str]:
    """A sentence for each set of GPUs in use that one and the same step would get probed."""
    by_way = defaultdict(list)
    for gpu in gpus:
        if gpu.to_verify:
            by_way[gpu.to_verify].append(gpu.id)
    return [f"To verify {', '.join(ids)}: {way}." for way, ids in by_way.items()]


def affected_text(affected: Iterable[Affected]) -> str:
    """Who was hit, as in "ada (job 12, processes 7, 8); bob (process 9)"."""
    pids: dict[tuple[str | None, str | None], list[int]] = defaultdict(list)
    for each in dict.fromkeys(affected):
        pids[each.user, each.job] += [] if each.pid is None else [each.pid]
    return "; ".join(_one_user(user, job, numbers) for (user, job), numbers in pids.items())


def port_rows(ports: Iterable[FabricPort]) -> list[tuple[str | None, ...]]:
    """Each port's name, kind, link, firmware, and errors since its counters began."""
    return [
        (
            port.name,
            (port.link_layer or "") + " (management)" * (port.role == "management"),
            port.link,
            port.firmware,
            ", ".join(f"{count} {name}" for name, count in port.errors.items() if count),
        )
        for port in ports
    ]


def _one_user(user: str | None, job: str | None, pids: Sequence[int]) -> str:
    details = [f"job {job}"] if job else []
    if pids:
        more = f" and {len(pids) - _PIDS_NAMED} more" if len(pids) > _PIDS_NAMED else ""
        details.append(f"process{'es' * (len(pids) > 1)} {', '.join(map(str, pids[:_PIDS_NAMED]))}{more}")
    return f"{user} ({', '.join(details)})" if user else ", ".join(details)
