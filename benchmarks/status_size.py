"""The size of the status and its summary on a large host, and how long their clients take.

Run `python -m benchmarks.status_size [--gpus 24] [--environments 10]`.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.state.storage.opening import open_store
from tests.support.steady_host import SteadyHost

_REPEATS = 5


def fill(host: SteadyHost, environments: int) -> None:
    """Run the full level on one GPU in one environment, and copy its records to all the others."""
    host.run("check", "--level", "full", "--gpu", host.gpus[0].id)
    for number in range(1, environments):
        host.script_workers(f"environment-{number}")
    # So that the daemon starts no round beside the measurements.
    host.run("pause")
    configuration = load_configuration(Overrides(config=str(host.config)))
    with contextlib.closing(open_store(configuration)) as store, store.changing() as state:
        for record in list(state.probes.values()):
            for place in (
                {"gpu": gpu.id, "environment": name} for gpu in host.gpus for name in host.interpreters
            ):
                copy = replace(
                    record, **place, results=tuple(replace(each, **place) for each in record.results)
                )
                state.probes[copy.key] = copy


def report(name: str, ask: Callable[[], str], interval: float) -> None:
    seconds = []
    for _ in range(_REPEATS):
        # Each answer is then made afresh, from a new sample.
        time.sleep(interval + 0.3)
        began, size = time.monotonic(), len(ask().encode())
        seconds.append(time.monotonic() - began)
    print(f"{name:28}{size / 1e6:8.3f} MB{statistics.median(seconds):8.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=24)
    parser.add_argument("--environments", type=int, default=10)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(SteadyHost(Path(folder), "amd", arguments.gpus)) as host,
    ):
        host.configure("telemetry", interval="2s")
        fill(host, arguments.environments)
        daemon = host.daemon()
        for path in ("/api/v1/status", "/api/v1/summary", "/"):
            report(path, lambda path=path: daemon.ask(path)[1], 2)
        for words in (("status", "--json"), ("status",), ("slurm", "health-check")):
            report(" ".join(words), lambda words=words: host.run(*words).stdout, 2)


if __name__ == "__main__":
    main()
