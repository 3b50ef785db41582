"""A made-up host with many GPUs, whose daemon has done a day's work and waits for its next round."""

import random
import sys
import time
from pathlib import Path

from gpuwatchd.worker.cases import FULL_PROBES
from tests.doubles.sysfs import gpu_metrics
from tests.lab import REPOSITORY, Daemon, Lab

_PATIENCE_SECONDS = 1200


class SteadyHost(Lab):
    """Readings and rounds come at their default intervals. Only the first baseline is brought forward."""

    def __init__(self, folder: Path, vendor: str, count: int) -> None:
        super().__init__(folder)
        self.vendor = vendor
        self.gpus = [self.add_amd() if vendor == "amd" else self.add_nvidia() for _ in range(count)]
        self.settings["environment"][0] |= {
            "python": sys.executable,
            "env": {
                "PYTHONPATH": str(REPOSITORY / "tests/doubles/steady_interpreter"),
                "TEST_VENDOR": vendor,
            },
        }
        self.settings |= {
            "silence": [],
            "telemetry": {"pyrsmi": False},
            "probes": {"full_interval": "1ms"},
            "upgrade": {"workers": 8},
        }
        # A real kernel's log is never empty, and reading one loads the rule engine.
        self.log_kernel(*(f"{gpu.id}: amdgpu: NVRM: ring {n} is up" for n, gpu in enumerate(self.gpus)))

    def settle(self, daemon: Daemon) -> None:
        """Wait until every GPU has the full level's results and a baseline."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while daemon.get("/metrics").count("\ngpuwatchd_baseline_timestamp_seconds{") < len(self.gpus):
            assert time.monotonic() < deadline, daemon.log
            time.sleep(1)
        status = daemon.status()
        assert status["health"] == "healthy", (status["gpus"], status["findings"])
        probed = {(result["gpu"], result["probe"]) for result in status["results"]}
        assert len(probed) == len(self.gpus) * len(FULL_PROBES), sorted(probed)

    def stir(self) -> None:
        """Move the readings that never rest on real GPUs, so that no cache can pass for speed."""
        energy = int(time.monotonic() * 60)
        for gpu in self.gpus:
            celsius, watts = random.randrange(35, 60), random.randrange(40, 90)
            if self.vendor == "nvidia":
                gpu.values |= {"celsius": celsius, "milliwatts": watts * 1000, "millijoules": energy * 1000}
            else:
                gpu.write(f"{gpu.hwmon}/temp1_input", celsius * 1000)
                gpu.write(f"{gpu.hwmon}/power1_average", watts * 1_000_000)
                gpu.write("gpu_metrics", gpu_metrics(energy=energy << 16))
        self.nvml.save()
