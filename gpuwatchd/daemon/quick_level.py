"""Choosing the GPUs for a quick round, on schedule and in between."""

import time
from collections.abc import Sequence

from gpuwatchd.config.loader import Configuration
from gpuwatchd.daemon.scheduler import Scheduler
from gpuwatchd.engine.backoff import Backoff
from gpuwatchd.engine.due import may_sleep
from gpuwatchd.engine.host_watcher import HostWatcher
from gpuwatchd.engine.round_runner import RoundRunner
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import ProbeRun
from gpuwatchd.probing.leases import Leases


class QuickLevel:
    """Chooses the GPUs for each quick round, and backs off from those whose rounds do not finish."""

    def __init__(
        self,
        configuration: Configuration,
        host: HostWatcher,
        rounds: RoundRunner,
        leases: Leases,
        scheduler: Scheduler,
    ) -> None:
        self._host = host
        self._rounds = rounds
        self._leases = leases
        self._scheduler = scheduler
        self._quick = configuration.quick_probes
        self._backoff = Backoff(first=2.0, longest=configuration.settings.probes.interval)

    def scheduled(self) -> list[Gpu]:
        """The GPUs for a scheduled round: all but the suspended ones that may stay asleep."""
        return [gpu for gpu in self._host.probeable() if not self._may_sleep(gpu)]

    def catching_up(self) -> list[Gpu]:
        """The GPUs with a pending round that are free for it now, between scheduled rounds."""
        waiting = [gpu for gpu in self._host.probeable() if self._backoff.allows(gpu.id)]
        pending = [gpu for gpu in waiting if gpu.id in self._host.overdue or self._lacks_round(gpu)]
        return [
            gpu
            for gpu in pending
            if not self._may_sleep(gpu) and self._leases.is_free(gpu, beside_idle_processes=True)
        ]

    def note(self, probe_runs: Sequence[ProbeRun]) -> None:
        self._backoff.note_round(probe_runs, still_due=self._lacks_round)

    def _lacks_round(self, gpu: Gpu) -> bool:
        with self._rounds.report(self._quick) as report:
            return report.sample is not None and report.missing_round(gpu, report.sample) is not None

    def _may_sleep(self, gpu: Gpu) -> bool:
        if gpu.state != "suspended" or self._lacks_round(gpu):
            return False
        with self._rounds.report(self._quick) as report:
            return may_sleep(report.records([gpu], self._quick), time.time(), self._scheduler.next_cron_time)
