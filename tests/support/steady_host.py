"""A made-up host with many GPUs, whose daemon has done a day's work and waits for its next round."""

import contextlib
import random
import time
from pathlib import Path

from msgspec.structs import replace

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.records import probe_key
from gpuwatchd.state.storage.database import Store
from gpuwatchd.worker.cases import FULL_PROBES, QUICK_PROBES
from tests.support.doubles.sysfs import gpu_metrics
from tests.support.lab import Daemon, Lab, causes

_TIMEOUT_SECONDS = 540
_PACKAGES = ("numpy", "triton", "tokenizers", "safetensors", "accelerate", "flash_attn", "blas", "dnn", "ccl")


class SteadyHost(Lab):
    """Readings and rounds come at their default intervals. Only the first baseline is brought forward."""

    def __init__(self, folder: Path, vendor: str, count: int) -> None:
        super().__init__(folder)
        self.vendor = vendor
        self.gpus = [self.add_amd() if vendor == "amd" else self.add_nvidia() for _ in range(count)]
        # The doubles make each GPU a degree warmer than the last, which would overheat a large host.
        for gpu in self.gpus:
            if vendor == "nvidia":
                gpu.values |= {"celsius": 41, "memory_celsius": 52}
            else:
                gpu.write_all({f"{gpu.hwmon}/temp{sensor}_input": 45_000 for sensor in (1, 2, 3)})
        self.nvml.save()
        self.script_workers(
            transformers="4.57.0", components=dict.fromkeys(_PACKAGES, "1.2.3"), top=-1, all_measurements=True
        )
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
        self._await_every_gpu(daemon, "\ngpuwatchd_baseline_timestamp_seconds{")
        status = daemon.status()
        assert status["health"] == "healthy", causes(status)
        probed = {(result["gpu"], result["probe"]) for result in status["results"]}
        assert len(probed) == len(self.gpus) * len(FULL_PROBES), sorted(probed)

    def copy_days_work(self, daemon: Daemon, model: "SteadyHost") -> None:
        """Give every GPU the full level and baseline of one of `model`'s, which saves nine workers each."""
        self._await_every_gpu(daemon, 'state="healthy"} 1.0')
        source = model.gpus[0].id
        with model._store() as store, store.reading() as state:
            records = [r for r in state.probes.values() if r.gpu == source and r.probe not in QUICK_PROBES]
            baseline = next(each for each in state.baselines.values() if each.gpu == source)
        with self._store() as store, store.changing() as state:
            for gpu in (each.id for each in self.gpus):
                stack = state.probes[probe_key(gpu, baseline.environment, QUICK_PROBES[0])].stack
                for record in records:
                    results = tuple(replace(result, gpu=gpu) for result in record.results)
                    copy = replace(record, gpu=gpu, stack=stack, results=results)
                    state.probes[copy.key] = copy
                copy = replace(baseline, gpu=gpu)
                state.baselines[copy.key] = copy

    def stir(self) -> None:
        """Move the readings that always vary on real GPUs, so that no cache can pass for speed."""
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

    def _store(self) -> contextlib.AbstractContextManager[Store]:
        return contextlib.closing(Store(self.state, HistorySettings()))

    def _await_every_gpu(self, daemon: Daemon, series: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while daemon.get("/metrics").count(series) < len(self.gpus):
            assert time.monotonic() < deadline, daemon.log
            time.sleep(1)
