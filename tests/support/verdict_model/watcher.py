"""gpuwatchd without its processes and files: the product's own recording and reporting, fed from a World."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatchd.config.loader import Configuration
from gpuwatchd.config.settings import Settings
from gpuwatchd.engine.probe_records import record_probe_run
from gpuwatchd.engine.status import HealthReport
from gpuwatchd.machines.folders import StateFolder
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.records import Hold
from gpuwatchd.model.results import MULTI_GPU
from gpuwatchd.model.state import State
from gpuwatchd.state.conditions import evidence
from gpuwatchd.state.inventory import expected_gpus
from gpuwatchd.state.pauses import maintenance_pause, pause_of, start_pause
from gpuwatchd.state.resuming import end_pause
from gpuwatchd.state.storage.schema import RECORD_TABLES
from gpuwatchd.state.transaction import Transaction
from gpuwatchd.worker.cases import FULL_PROBES, QUICK_PROBES

CONFIGURED, AD_HOC = ("one", "two"), "/home/ada/venv/bin/python"
LEVELS = {
    "quick": QUICK_PROBES,
    "full": tuple(probe for probe in FULL_PROBES if probe != MULTI_GPU),
    "gemm": ("gemm",),
}


@cache
def configuration(environments=CONFIGURED, exclude=(), is_rushed=False):
    return Configuration(
        file=Path("config.toml"),
        settings=Settings(exclude=exclude),
        state_folder=StateFolder(top=Path("never-opened"), purpose="observe"),
        environments=tuple(Environment(name=name, kind="python", argv=(name,)) for name in environments),
        environment_names=frozenset((*CONFIGURED, *environments)),
        ad_hoc_environments=frozenset(environments) - set(CONFIGURED),
        has_short_deadline=is_rushed,
    )


class Watcher:
    def __init__(self, world):
        self.world, self.state = world, State()
        self.gpus, self.sample = [], None
        # This boot's log, and how much of it the running process has read.
        self.log, self._read = [], 0

    def transaction(self):
        return Transaction(self.state, self.world.now(), self.world.boot_id)

    def observe(self, exclude):
        """Return whether the host was read, which it is not while it is paused."""
        if maintenance_pause(self.state.holds.values()):
            self.sample = None
            return False
        settings, self.sample = configuration(exclude=exclude).settings, self.world.sample()
        self.transaction().apply(evidence.Sampled(self.sample, settings))
        self.gpus = expected_gpus(self.state, self.sample)
        lines = [evidence.KernelLine(n, 5.0, self.log[n]) for n in range(self._read, len(self.log))]
        self._read = len(self.log)
        self.transaction().apply(
            evidence.KernelLogRead(
                lines=lines, at_end=True, gpus=self.gpus, uptime_seconds=4000, settings=settings
            )
        )
        return True

    def probe(self, chosen, level, only_slot=None):
        return [
            self.world.probe(
                gpu,
                environment,
                LEVELS[level],
                is_paused=pause_of(self.state.holds.values(), gpu) is not None,
                is_rushed=chosen.has_short_deadline,
            )
            for gpu in self.gpus
            if gpu.state not in ("unmanaged", "partitioned") and only_slot in (None, gpu.pci_address)
            for environment in chosen.environments
        ]

    def record(self, runs, chosen, state):
        """As a round does: passes at once, and failures with the whole round as their controls."""
        for run in sorted(runs, key=lambda run: bool(run.diagnoses)):
            transaction = Transaction(state, self.world.now(), self.world.boot_id)
            record_probe_run(transaction, run, runs, chosen, kernel=None, unattended=False)

    def pause(self, slot):
        transaction = self.transaction()
        hold = Hold(name="ada", gpu=slot, by="ada", since=transaction.now)
        transaction.apply(evidence.MaintenanceBegan(hold, len(self.log) - 1))
        start_pause(self.state, hold)

    def resume(self):
        for hold in list(self.state.holds.values()):
            end_pause(self.transaction(), hold, "was released", "ada", len(self.log) - 1)

    def restart(self):
        """Only what the database can store is left, and the log is read again from its start."""
        self._read = 0
        self.state = State(
            **{
                table: msgspec.json.decode(
                    msgspec.json.encode(getattr(self.state, table)), type=dict[str, kind]
                )
                for table, kind in RECORD_TABLES.items()
            }
        )

    def clear(self, slot):
        request = evidence.OperatorCleared(gpus=[slot], causes=(), by="ada", reason="looked at it")
        self.transaction().apply(request)

    def status(self):
        report = HealthReport(
            configuration=configuration(),
            state=self.state,
            gpus=self.gpus,
            sample=self.sample,
            probes=QUICK_PROBES,
            skips={},
        )
        return replace(report.status(self.world.now()), results=())
