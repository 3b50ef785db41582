"""Running a round of probes and stack checks, and recording what it finds."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.engine.host_watcher import HostWatcher
from gpuwatchd.engine.probe_records import record_visit
from gpuwatchd.engine.prober import Prober
from gpuwatchd.engine.stack_records import Inspector
from gpuwatchd.engine.status import Verdict
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.environment import Software
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.results import ALL_CASES, Result, Visit
from gpuwatchd.probing.leases import Turns
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.runner import skipped_visit
from gpuwatchd.state.conditions.transaction import open_book
from gpuwatchd.state.storage.database import Store


class RoundRunner:
    """Runs one round at a time, and gives any thread the health that follows from the records."""

    def __init__(
        self,
        configuration: Configuration,
        store: Store,
        classifier: Classifier,
        host: HostWatcher,
        turns: Turns,
    ) -> None:
        # The environments that the latest round found without torch.
        self.without_torch: set[str] = set()
        # By environment: what our own latest worker found, under our own variables.
        self.software: dict[str, Software] = {}
        self._configuration = configuration
        self._store = store
        self._classifier = classifier
        self._host = host
        self._turns = turns
        self._skips: dict[str, Sequence[Result]] = {}

    def run(
        self,
        gpus: Sequence[Gpu],
        plan: RoundPlan,
        *,
        inspect: bool = True,
        on_change: Callable[[], None] = lambda: None,
    ) -> list[Visit]:
        """Probe `gpus` and, with `inspect`, run the stack checks. The host must have been sampled."""
        sample = self._host.sample
        if sample is None:
            environments = self._configuration.environments
            skipped = [
                skipped_visit(gpu, each, plan.probes, "the host is paused")
                for gpu in gpus
                for each in environments
            ]
            self._record(skipped, skipped, boot_id(str(self._configuration.sysroot)), None)
            return skipped
        inspector = (
            Inspector(self._configuration, self._store, self._classifier, self._host.gpus, sample)
            if inspect
            else None
        )
        if inspector:
            inspector.check_host()
            on_change()
        # A worker on the CPU is not pinned, so it can inspect too, which saves an import of torch.
        options = inspector.options if inspector and list(gpus) == [CPU] and plan.probes else None
        visits = self._probe(gpus, sample, plan, options, on_change) if plan.probes else []
        on_change()
        self.without_torch = {visit.environment.name for visit in visits if not visit.has_torch}
        if inspector:
            self._inspect(inspector, visits if options is not None else None, plan)
            on_change()
        return visits

    def record_failures(self, visit: Visit) -> None:
        """Enter a visit that was made outside any round."""
        self._host.read_kernel_log()
        sample = self._host.sample
        boot = sample.boot_id if sample else boot_id(str(self._configuration.sysroot))
        self._record([visit], [visit], boot, sample.kernel_release if sample else None)

    @contextlib.contextmanager
    def verdict(self, probes: Sequence[str]) -> Iterator[Verdict]:
        """The ledger stays locked while the verdict is in use."""
        with self._store.reading() as ledger:
            yield Verdict(
                configuration=self._configuration,
                ledger=ledger,
                gpus=self._host.gpus,
                sample=self._host.fresh_sample,
                probes=probes,
                skips=dict(self._skips),
            )

    def _probe(
        self,
        gpus: Sequence[Gpu],
        sample: HostSample,
        plan: RoundPlan,
        options: dict[str, object] | None,
        on_change: Callable[[], None],
    ) -> list[Visit]:
        visits: list[Visit] = []
        for gpu in gpus if self._is_quick(plan.probes) else ():
            self._host.overdue.discard(gpu.id)
            self._skips.pop(gpu.id, None)

        def finished(visit: Visit) -> None:
            visits.append(visit)
            if visit.software:
                self.software[visit.environment.name] = visit.software
            # While the GPU still counts as ours, so that our worker's faults are not taken for a user's.
            self._host.read_kernel_log()
            if not _awaits_witnesses(visit):
                self._record([visit], [], sample.boot_id, sample.kernel_release)
                on_change()

        Prober(
            configuration=self._configuration,
            store=self._store,
            turns=self._turns,
            classifier=self._classifier,
            sample=sample,
            plan=plan,
            on_visit=finished,
            inspection_options=options,
        ).probe(gpus)
        # Failures wait for the end of the round, because whom to blame depends on how the others fared.
        self._record(list(filter(_awaits_witnesses, visits)), visits, sample.boot_id, sample.kernel_release)
        order = [gpu.id for gpu in gpus]
        return sorted(visits, key=lambda visit: order.index(visit.gpu.id))

    def _record(
        self, visits: list[Visit], whole_round: list[Visit], boot: str | None, kernel: str | None
    ) -> None:
        with open_book(self._store, boot) as book:
            for visit in visits:
                record_visit(book, visit, whole_round, self._configuration.environment_names, kernel)
                if self._is_quick(visit.unfinished):
                    skips = [result for result in visit.results if result.case == ALL_CASES]
                    earlier = [
                        each
                        for each in self._skips.get(visit.gpu.id, ())
                        if each.environment != visit.environment.name
                    ]
                    self._skips[visit.gpu.id] = [*earlier, *skips]
                    self._host.overdue.add(visit.gpu.id)

    def _inspect(self, inspector: Inspector, cpu_visits: list[Visit] | None, plan: RoundPlan) -> None:
        if cpu_visits is not None:
            for visit in cpu_visits:
                if visit.software and visit.inspection is not None:
                    inspector.enter(visit.environment, visit.software, visit.inspection)
            return
        for environment in self._configuration.environments:
            if not inspector.check_environment(environment, plan):
                self.without_torch.add(environment.name)

    def _is_quick(self, probes: Iterable[str]) -> bool:
        return any(probe in self._configuration.quick_probes for probe in probes)


def _awaits_witnesses(visit: Visit) -> bool:
    """A failure does, unless it hung a GPU: the host may not live to see the end of the round."""
    failures = [result for result in visit.results if result.counts]
    return bool(failures) and (visit.gpu.vendor == "cpu" or not any(result.hung for result in failures))
