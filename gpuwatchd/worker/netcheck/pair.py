"""One rank of a pair of nodes: timed all-reduces whose every sum is checked."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from ..device import open_device
from ..protocol import Channel
from .store import connect

# A prime, so that a chunk which lands in the wrong place shows.
_PERIOD = 8191
# The first may also set up connections, so there are two however slow the link.
_FEWEST_REPEATS, _MOST_REPEATS = 2, 20
_TIMED_SECONDS = 2.0


def run(request: dict[str, Any], channel: Channel) -> None:
    rank, size = request["rank"], request["size"]
    place = _open(request)
    store = connect(request["store"])
    channel.send("ready")
    store.set(f"ready {rank}", "yes")
    store.wait([f"ready {each}" for each in range(size)])
    channel.send("met")
    distributed: Any = torch.distributed
    backend = "gloo" if place.type == "cpu" else "nccl"
    # The command's deadline comes first, and ends this process however it is stuck.
    timeout = timedelta(seconds=request["store"]["timeout"])
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    periods = max(1, request["bytes"] // 4 // _PERIOD)
    repeats = [_reduce(request, place, periods, turn) for turn in range(_FEWEST_REPEATS)]
    if rank == 0:
        store.set("repeats", str(min(_MOST_REPEATS, int(_TIMED_SECONDS / repeats[-1][0]))))
    turns = range(_FEWEST_REPEATS, int(store.get("repeats")))
    repeats += [_reduce(request, place, periods, turn) for turn in turns]
    # A rank that left early would break the connections of one that is still reading.
    store.set(f"finished {rank}", "yes")
    store.wait([f"finished {each}" for each in range(size)])
    # The fastest, because other traffic and other processes only ever add time.
    seconds = min(seconds for seconds, _ in repeats)
    wrong = next((wrong for _, wrong in repeats if wrong), None)
    channel.send("result", bytes_per_second=periods * _PERIOD * 4 / seconds, wrong=wrong)


def _open(request: dict[str, Any]) -> torch.device:
    torch.set_num_threads(1)
    if not open_device(request["target"], request["vendors"]).is_gpu:
        return torch.device("cpu")
    place = torch.device(f"cuda:{request['local_rank']}")
    torch.cuda.set_device(place)
    torch.zeros(1).to(place)
    return place


def _share(rank: int, size: int, turn: int) -> torch.Tensor:
    """One period of what a rank contributes: integers, whose sum is exact, as wide as it leaves room for."""
    span = (1 << 32) // size - 1
    return (torch.arange(_PERIOD) * (2654435761 + 81006 * rank) + 2246822519 * turn) % span - span // 2


def _reduce(
    request: dict[str, Any], place: torch.device, periods: int, turn: int
) -> tuple[float, str | None]:
    """The seconds that one all-reduce took, and what was wrong with its sums, if anything."""
    rank, size = request["rank"], request["size"]
    values = _share(rank, size, turn).int().to(place).repeat(periods)
    expected = torch.stack([_share(each, size, turn) for each in range(size)]).sum(0).int().to(place)
    # A barrier, so that the time is not that of waiting for the other ranks.
    torch.distributed.all_reduce(torch.zeros(_PERIOD).to(place))
    _synchronize(place)
    start = time.perf_counter()
    torch.distributed.all_reduce(values)
    _synchronize(place)
    seconds = time.perf_counter() - start
    differs = (values.view(periods, _PERIOD) != expected).view(-1)
    if not bool(differs.any()):
        return seconds, None
    index = int(differs.to(torch.uint8).argmax())
    first = f"at {index} it got {int(values[index])} for {int(expected[index % _PERIOD])}"
    return seconds, f"{int(differs.sum())} of {len(differs)} sums were wrong; {first}"


def _synchronize(place: torch.device) -> None:
    if place.type == "cuda":
        torch.cuda.synchronize(place)
