"""One machine under one configuration: looking at it, probing it, and giving the verdict."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.logs import Classifier, KernelFinding
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.environment import Software
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.results import ALL_CASES, Result, Visit
from gpuwatchd.probing.visit import skipped_visit
from gpuwatchd.rounds.book import open_book
from gpuwatchd.rounds.driver_access import DriverAccess
from gpuwatchd.rounds.holds import expire_holds
from gpuwatchd.rounds.inspections import Inspector
from gpuwatchd.rounds.inventory import remembered_gpus, take_inventory
from gpuwatchd.rounds.kernel_watch import KernelWatch
from gpuwatchd.rounds.plan import RoundPlan
from gpuwatchd.rounds.prober import Prober
from gpuwatchd.rounds.readings import record_sample
from gpuwatchd.rounds.storms import close_storms
from gpuwatchd.rounds.turns import Turns
from gpuwatchd.rounds.verdict import Verdict
from gpuwatchd.rounds.visit_records import record_visit
from gpuwatchd.store.database import Store

_STALE_AFTER_INTERVALS = 3
_STALE_MARGIN_SECONDS = 15


class Machine:
    """Thread-safe, for one round at a time."""

    def __init__(self, configuration: Configuration, store: Store, classifier: Classifier) -> None:
        self.configuration = configuration
        self.gpus: Sequence[Gpu] = ()
        # GPUs that are owed a round: theirs was skipped, or something happened to them since.
        self.overdue: set[str] = set()
        # The environments that the latest round found without torch.
        self.without_torch: set[str] = set()
        # By environment: what our own latest worker found, under our own variables.
        self.software: dict[str, Software] = {}
        self.store = store
        self.classifier = classifier
        self._driver = DriverAccess(configuration, store)
        self.turns = Turns(configuration, store, self._driver)
        self._kernel = KernelWatch(configuration.sysroot, store, classifier)
        self._observing = threading.Lock()
        # The latest one. None before the first, and while the host is paused.
        self.sample: HostSample | None = None
        self._sampled = 0.0
        # When the latest look that also took the Xid events began.
        self._full_look_began = 0.0
        self._closed = False
        self._skips: dict[str, Sequence[Result]] = {}

    @property
    def has_looked(self) -> bool:
        return self._sampled > 0

    @property
    def paused(self) -> bool:
        return self.has_looked and self.sample is None

    def observe(self, *, with_xid_events: bool = False) -> None:
        """Read the host and judge it. NVML tells each listener of an Xid, so only one may count it."""
        settings, sysroot = self.configuration.settings, self.configuration.sysroot
        asked = time.monotonic()
        with self._observing:
            # Each GPU's workers ask for readings of all. Those that queued behind one look share the next.
            if self._closed or self._full_look_began > asked:
                return
            began = time.monotonic()
            this_boot = boot_id(str(sysroot))
            with open_book(self.store, this_boot) as book:
                expire_holds(book, sysroot)
                close_storms(book)
            sample = self._driver.sample()
            # Closing cut the sample short, so it says nothing about the host.
            if self._closed:
                return
            with open_book(self.store, sample.boot_id if sample else this_boot) as book:
                if sample is None:
                    self.gpus = remembered_gpus(book.ledger) or self.gpus
                else:
                    self.gpus = take_inventory(book.ledger, sample, settings.exclude)
                    record_sample(book, self.gpus, sample, settings)
                self.sample, self._sampled = sample, time.monotonic()
            self.overdue.update(gpu.id for gpu in self.gpus if gpu.state not in ("ready", "suspended"))
            self.read_kernel_log()
            if sample and with_xid_events and settings.logs.kernel:
                self._owe_rounds(self._kernel.take_xids(self.gpus, sample))
            if with_xid_events:
                self._full_look_began = began

    def read_kernel_log(self) -> bool:
        """Return whether it held news."""
        sample = self.sample
        if sample is None or self._closed or not self.configuration.settings.logs.kernel:
            return False
        news = self._kernel.poll(self.gpus, sample)
        self._owe_rounds(news)
        return bool(news)

    def probeable(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.state not in ("unmanaged", "partitioned")]

    def run_round(
        self,
        gpus: Sequence[Gpu],
        plan: RoundPlan,
        *,
        inspect: bool = True,
        on_change: Callable[[], None] = lambda: None,
    ) -> list[Visit]:
        """Probe `gpus` and, with `inspect`, run the stack checks. `observe` must have run."""
        sample = self.sample
        if sample is None:
            environments = self.configuration.environments
            skipped = [
                skipped_visit(gpu, each, plan.probes, "the host is paused")
                for gpu in gpus
                for each in environments
            ]
            self._record(skipped, skipped, boot_id(str(self.configuration.sysroot)), None)
            return skipped
        inspector = (
            Inspector(self.configuration, self.store, self.classifier, self.gpus, sample) if inspect else None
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
        self.read_kernel_log()
        sample = self.sample
        boot = sample.boot_id if sample else boot_id(str(self.configuration.sysroot))
        self._record([visit], [visit], boot, sample.kernel_release if sample else None)

    @contextlib.contextmanager
    def verdict(self, probes: Sequence[str]) -> Iterator[Verdict]:
        """The ledger stays locked while the verdict is in use."""
        telemetry = self.configuration.settings.telemetry
        limit = _STALE_AFTER_INTERVALS * max(telemetry.interval, telemetry.timeout) + _STALE_MARGIN_SECONDS
        with self.store.reading() as ledger:
            yield Verdict(
                configuration=self.configuration,
                ledger=ledger,
                gpus=self.gpus,
                sample=self.sample if time.monotonic() - self._sampled < limit else None,
                probes=probes,
                skips=dict(self._skips),
            )

    def close(self) -> None:
        self._closed = True
        self._driver.abort()
        with self._observing:
            self._driver.close()
            self._kernel.close()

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
            self.overdue.discard(gpu.id)
            self._skips.pop(gpu.id, None)

        def finished(visit: Visit) -> None:
            visits.append(visit)
            if visit.software:
                self.software[visit.environment.name] = visit.software
            # While the GPU still counts as ours, so that our worker's faults are not taken for a user's.
            self.read_kernel_log()
            if not _awaits_witnesses(visit):
                self._record([visit], [], sample.boot_id, sample.kernel_release)
                on_change()

        Prober(
            configuration=self.configuration,
            store=self.store,
            turns=self.turns,
            classifier=self.classifier,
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
        with open_book(self.store, boot) as book:
            for visit in visits:
                record_visit(book, visit, whole_round, self.configuration.environment_names, kernel)
                if self._is_quick(visit.unfinished):
                    skips = [result for result in visit.results if result.case == ALL_CASES]
                    earlier = [
                        each
                        for each in self._skips.get(visit.gpu.id, ())
                        if each.environment != visit.environment.name
                    ]
                    self._skips[visit.gpu.id] = [*earlier, *skips]
                    self.overdue.add(visit.gpu.id)

    def _inspect(self, inspector: Inspector, cpu_visits: list[Visit] | None, plan: RoundPlan) -> None:
        if cpu_visits is not None:
            for visit in cpu_visits:
                if visit.software and visit.inspection is not None:
                    inspector.enter(visit.environment, visit.software, visit.inspection)
            return
        for environment in self.configuration.environments:
            if not inspector.check_environment(environment, plan):
                self.without_torch.add(environment.name)

    def _owe_rounds(self, news: list[KernelFinding]) -> None:
        for found in news:
            if found.user_fault or found.severity != "notice":
                hit = [gpu for gpu in self.gpus if gpu.pci_address == found.gpu]
                if not self.turns.caused(hit, found.pid):
                    self.overdue.update(gpu.id for gpu in hit)

    def _is_quick(self, probes: Iterable[str]) -> bool:
        return any(probe in self.configuration.quick_probes for probe in probes)


def _awaits_witnesses(visit: Visit) -> bool:
    """A failure does, unless it hung a GPU: the host may not live to see the end of the round."""
    failures = [result for result in visit.results if result.counts]
    return bool(failures) and (visit.gpu.vendor == "cpu" or not any(result.hung for result in failures))
