"""How often `netcheck` is right: on 1,000 simulated nodes, and on five sound ones under each real launcher.

The second part needs root, and the Slurm that `make e2e` installs.
"""

import collections
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

from tests.e2e.netcheck_job import Job, verdicts
from tests.e2e.nodes import Network
from tests.e2e.slurm_cluster import Nodes
from tests.support.netcheck_simulation import FAULTS, named, simulate

NODES, JOBS, RUNS = 1000, 100, 10


def simulated(bad: int) -> bool:
    right, rounds = 0, collections.Counter[int]()
    for seed in range(JOBS):
        random = Random(seed)
        faults = {rank: random.choice(list(FAULTS)) for rank in random.sample(range(NODES), bad)}
        report = simulate(NODES, faults, random)
        right += named(report) == {rank: FAULTS[kind] for rank, kind in faults.items()}
        rounds[report.rounds] += 1
    print(
        f"{bad} bad of {NODES}: every verdict right in {right} of {JOBS} jobs; jobs by rounds: {dict(rounds)}"
    )
    return right == JOBS


def sound(launcher: str, run: Callable[[], dict]) -> bool:
    passed, seconds = 0, []
    for _ in range(RUNS):
        began = time.perf_counter()
        passed += not verdicts(run())
        seconds.append(time.perf_counter() - began)
    print(f"{launcher}: {passed} of {RUNS} sound jobs passed, in a median {statistics.median(seconds):.0f} s")
    return passed == RUNS


def main() -> None:
    met = [simulated(bad) for bad in (0, 10, 100)]
    with contextlib.ExitStack() as stack:
        folder, network = Path(stack.enter_context(tempfile.TemporaryDirectory())), Network(5)
        stack.callback(network.stop)
        network.start()
        job = Job(folder, network)
        met.append(sound("torchrun", job.under_torchrun))
        cluster = Nodes(
            folder / "slurm", network, "NodeName=n[1-5]", "PartitionName=all Nodes=ALL Default=YES"
        )
        stack.callback(cluster.stop)
        cluster.start()
        met.append(sound("Slurm", lambda: job.under_slurm(cluster)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
