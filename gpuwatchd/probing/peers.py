"""Which GPUs take part in multi_gpu together."""

from collections import defaultdict
from collections.abc import Sequence

from gpuwatchd.model.gpu import Gpu


def peer_groups(gpus: Sequence[Gpu]) -> list[list[Gpu]]:
    """The sets of working GPUs that one job could use together. A partition stands alone."""
    groups: dict[str, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        if gpu.state in ("ready", "suspended"):
            groups[gpu.id if gpu.parent else gpu.vendor].append(gpu)
    return list(groups.values())


def lacks_its_peers(group: Sequence[Gpu], machine_gpus: Sequence[Gpu]) -> bool:
    """Whether `group` is a single GPU whose peers were left out, so that skipping it proves nothing."""
    return len(group) == 1 and any(
        len(whole) > 1 and group[0].id in (gpu.id for gpu in whole) for whole in peer_groups(machine_gpus)
    )
