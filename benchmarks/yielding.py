"""How long a worker outlives a job's arrival, beside the promised second.

The real daemon watches a made-up GPU. Its worker is the worst kind: it ignores SIGTERM and holds the GIL.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.lab import Lab, eventually

TRIALS = 5
PROMISED_SECONDS = 1.0


def seconds_to_yield(vendor: str) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        gpu = lab.add_amd() if vendor == "amd" else lab.add_nvidia()
        del lab.settings["telemetry"]["interval"]
        stuck = lab.python.plant("nll_loss_forward", "hang_deaf")
        lab.daemon()
        eventually(stuck)
        workers = lab.workers()
        gpu.start_job(lab.root.add_process(4242))
        arrived = time.perf_counter()
        while any(worker.is_running() for worker in workers):
            time.sleep(0.002)
        return time.perf_counter() - arrived


def main() -> None:
    for vendor in ("amd", "nvidia"):
        ratios = [seconds_to_yield(vendor) / PROMISED_SECONDS for _ in range(TRIALS)]
        print(f"{vendor}: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f} of a second")


if __name__ == "__main__":
    main()
