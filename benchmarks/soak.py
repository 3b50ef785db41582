"""The real daemon at a greatly raised rate, under faults that come and go. Fails unless it stays flat.

Eight stub GPUs are read 20 times and probed 150 times as often as by default, by workers that need no torch.
Reloads and kills stop halfway, because starting afresh would hide a leak.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.records import Event
from gpuwatchd.state.storage.database import Store
from tests.support.doubles import nvml
from tests.support.faults import USERS_FAULT, kernel_failures, passes, quick_level_lab
from tests.support.lab import Lab, causes, eventually

HISTORY_MIB = 1
# Free pages are reused, not returned, and the write-ahead log is emptied at 4 MiB.
DATABASE_BOUND_MIB = 1.25 * HISTORY_MIB
LOG_BOUND_MIB = 4.5
# How far the end may lie above the start.
ALLOWED_GROWTH = {"daemon_mib": 4.0, "sampler_mib": 3.0, "descriptors": 2, "threads": 1, "series": 10}
WARM_UP_CYCLES = 2
FEWEST_CYCLES = WARM_UP_CYCLES + 4
MIB = 1 << 20


class Reading(NamedTuple):
    minutes: float
    daemon_mib: float
    sampler_mib: float
    descriptors: int
    threads: int
    series: int
    database_mib: float
    log_mib: float


class Soak:
    def __init__(self, rig: Lab) -> None:
        self.rig = rig
        self.gpus = [rig.add_nvidia() for _ in range(6)]
        self.cards = [rig.add_amd() for _ in range(2)]
        self.job_log = rig.folder / "job.out"
        rig.configure("probes", interval="4s", timeout="3s")
        rig.configure("telemetry", interval="250ms", timeout="2s")
        rig.configure("history", max_size_mib=HISTORY_MIB)
        rig.configure("logs", jobs=[str(self.job_log)])
        fill_history(rig.state)
        self.daemon = rig.daemon()
        self.began = time.monotonic()
        self.scrapes = self.messages = 0

    def cycle(self, *, restarts: bool) -> Reading:
        for together in (
            (self.lost_gpu, self.crashing_case, self.job),
            (self.hung_gpu, self.wrong_result, self.hold),
        ):
            with contextlib.ExitStack() as faults:
                for cause in [faults.enter_context(fault()) for fault in together]:
                    self.work_until(lambda status, cause=cause: cause is None or cause in causes(status))
        self.work_until(lambda status: status["health"] == "healthy")
        if restarts:
            self.daemon.reload()
            with contextlib.suppress(psutil.NoSuchProcess):
                eventually(self.rig.samplers)[0].kill()
        rounds = passes(self.daemon)
        self.work_until(lambda status: status["health"] == "healthy" and passes(self.daemon) >= rounds + 8)
        return self.measure()

    def work_until(self, test: Callable[[dict], bool]) -> None:
        def work() -> bool:
            for _ in range(10):
                self.daemon.get("/metrics")
                time.sleep(0.04)
            self.scrapes += 10
            # On the GPU that jobs use, which each burst makes due for a probe.
            self.rig.log_xid(self.gpus[5], USERS_FAULT, times=40)
            self.messages += 40
            return test(self.daemon.status())

        eventually(work, "the daemon to follow a fault or its end")

    @contextlib.contextmanager
    def lost_gpu(self) -> Iterator[str]:
        self.gpus[0].set(error=nvml.GPU_IS_LOST)
        yield "gpu_lost"
        self.gpus[0].set(error=None)

    @contextlib.contextmanager
    def hung_gpu(self) -> Iterator[str]:
        self.gpus[1].set(hang=True)
        yield "gpu_hang"
        self.gpus[1].set(hang=False)

    @contextlib.contextmanager
    def crashing_case(self) -> Iterator[str]:
        self.rig.python.plant("case", "abort", gpu=self.gpus[2].uuid, times=2)
        yield "crashed"
        self.rig.python.heal()

    @contextlib.contextmanager
    def wrong_result(self) -> Iterator[str]:
        self.rig.python.plant("case", "wrong", gpu=self.gpus[3].uuid, times=1)
        yield "wrong_result"
        self.rig.python.heal()
        self.rig.run("clear", "--gpu", self.gpus[3].id).check_returncode()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self.rig.run("pause", "--gpu", self.cards[0].id, "--wait", "1m").check_returncode()
        yield
        self.rig.run("resume", "--gpu", self.cards[0].id).check_returncode()

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        self.gpus[5].start_job(4242)
        yield
        with self.job_log.open("a") as log:
            log.write("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
        self.gpus[5].stop_job(4242)

    def measure(self) -> Reading:
        """Descriptors and threads at their fewest, which is between rounds."""
        daemon, counts = psutil.Process(self.daemon.process.pid), []
        while len(counts) < 20:
            if len(daemon.children()) == 1:
                counts.append((daemon.num_fds(), daemon.num_threads()))
            time.sleep(0.05)
        [sampler] = eventually(self.rig.samplers)
        lines = self.daemon.get("/metrics").splitlines()
        return Reading(
            minutes=(time.monotonic() - self.began) / 60,
            daemon_mib=daemon.memory_info().rss / MIB,
            sampler_mib=sampler.memory_info().rss / MIB,
            descriptors=min(descriptors for descriptors, _ in counts),
            threads=min(threads for _, threads in counts),
            series=sum(not line.startswith("#") for line in lines),
            database_mib=self.rig.database.stat().st_size / MIB,
            log_mib=(self.rig.state / "state.db-wal").stat().st_size / MIB,
        )

    def finish(self) -> list[str]:
        """Print what was done, and return what went wrong."""
        daemon = self.daemon
        eventually(lambda: kernel_failures(daemon) >= self.messages, "the last kernel messages")
        counted, times = kernel_failures(daemon), psutil.Process(daemon.process.pid).cpu_times()
        cores = sum(times[:4]) / (time.monotonic() - self.began)
        print(
            f"{passes(daemon):.0f} passing probes, {self.scrapes} scrapes, {self.messages} kernel messages; "
            f"the daemon and its children used {cores:.2f} of a core"
        )
        self.rig.stop_and_find_nothing_left(daemon)
        checks = {
            f"{counted:.0f} kernel messages were counted": counted == self.messages,
            "the database is damaged": self.rig.database_is_sound() and "damaged" not in daemon.log,
        }
        return [problem for problem, sound in checks.items() if not sound]


def fill_history(folder: Path) -> None:
    """To its bound, so that even a short run has to prune."""
    with contextlib.closing(Store(folder, HistorySettings(max_size_mib=HISTORY_MIB))) as store:
        for _ in range(60 * HISTORY_MIB):
            with store.changing() as state:
                state.new_events += [Event(time=time.time(), kind="failure", reason="x" * 1000)] * 20


def growth_problems(readings: list[Reading]) -> list[str]:
    settled = readings[WARM_UP_CYCLES:]
    third = max(2, len(settled) // 3)
    problems = []
    for name, allowed in ALLOWED_GROWTH.items():
        values = [getattr(reading, name) for reading in settled]
        first, last = statistics.median(values[:third]), statistics.median(values[-third:])
        print(f"{name}: {first:.1f} at first, {last:.1f} at last")
        if last > first + allowed:
            problems.append(f"{name} grew by {last - first:.1f}, and {allowed:g} is allowed")
    for name, bound in (("database_mib", DATABASE_BOUND_MIB), ("log_mib", LOG_BOUND_MIB)):
        if (most := max(getattr(reading, name) for reading in readings)) > bound:
            problems.append(f"{name} reached {most:.2f}, and its bound is {bound:g}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help=f"at least {FEWEST_CYCLES} cycles run")
    minutes = parser.parse_args().minutes
    readings: list[Reading] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(quick_level_lab(Path(folder))) as rig:
        soak = Soak(rig)
        print(*(f"{name:>12}" for name in Reading._fields))
        while len(readings) < FEWEST_CYCLES or readings[-1].minutes < minutes:
            readings.append(soak.cycle(restarts=not readings or readings[-1].minutes < minutes / 2))
            print(*(f"{value:12.{2 * isinstance(value, float)}f}" for value in readings[-1]), flush=True)
        problems = soak.finish() + growth_problems(readings)
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "flat, and within its bounds")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
