"""The daemon's working threads under one configuration. A reload replaces the whole service."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from gpuwatchd.config.loader import Configuration
from gpuwatchd.daemon.discovery import Discovery
from gpuwatchd.daemon.full_level import FullLevel
from gpuwatchd.daemon.kubernetes import NodeUpdates
from gpuwatchd.daemon.liveness import Liveness
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.daemon.quick_level import QuickLevel
from gpuwatchd.daemon.scheduled_burn import run_scheduled_burn
from gpuwatchd.daemon.scheduler import Scheduler, Work
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.engine.job_watch import JobWatch
from gpuwatchd.isolate.backoff import backed_off_cases
from gpuwatchd.isolate.narrowing import isolate_new_failures
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.rotation import Rotation
from gpuwatchd.process.heap import trim_heap
from gpuwatchd.process.heartbeat import HEARTBEATS
from gpuwatchd.state.storage.database import Store

logger = logging.getLogger(__name__)

# How soon a pause, another process's check or a kernel message is noticed.
_POLL_SECONDS = 0.5
_SHORTEST_SLEEP_SECONDS = 0.05
_RETRY_SECONDS = 60
_JOB_LOG_SECONDS = 2.0
_STALL_CHECK_SECONDS = 5
_STOP_SECONDS = 15


class Service:
    """The threads that sample the host, run rounds, follow job logs and publish the results."""

    def __init__(
        self, configuration: Configuration, store: Store, classifier: Classifier, publisher: Publisher
    ) -> None:
        self.configuration = configuration
        self._engine = Engine(configuration, store, classifier)
        self._store = store
        self._classifier = classifier
        self._publisher = publisher
        self.liveness = Liveness(configuration.settings.telemetry)
        self.has_published = threading.Event()
        self._stop = threading.Event()
        # A round that fails sets this too, to stop its other workers, so it cannot be `_stop` itself.
        self._stop_round = threading.Event()
        self._wake_prober = threading.Event()
        self._scheduler = Scheduler(configuration.settings, on_round_due=self._wake_prober.set)
        self._quick = QuickLevel(
            configuration, self._engine.host, self._engine.rounds, self._engine.leases, self._scheduler
        )
        self._full = FullLevel(self._engine, self._scheduler)
        self._discovery = Discovery(
            configuration, lambda: self._engine.host.sample, publisher.offer_discovery, self._stop
        )
        self.node_updates = NodeUpdates(configuration, store, publisher, self.has_published, self._stop)
        self._round_numbers = itertools.count()
        self._threads: list[threading.Thread] = []
        self._revision: int | None = None
        self._next_poll = time.monotonic()

    def start(self) -> None:
        self._threads = [
            self._loop("watch", self._watch, self._sleep),
            self._loop("probe", self._probe, self._sleep_after_failure),
            self._loop("stall", self._publish_if_stalled, lambda: self._stop.wait(_STALL_CHECK_SECONDS)),
        ]
        if patterns := self.configuration.settings.logs.jobs:
            # Not joined when stopping: a dead file server can block it for ever.
            threading.Thread(target=self._follow_job_logs, args=(patterns,), name="jobs", daemon=True).start()
        self._discovery.start()
        self.node_updates.start()

    def stop(self) -> None:
        self._stop.set()
        self._stop_round.set()
        self._wake_prober.set()
        self._engine.close()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def succeed(self, earlier: "Service") -> None:
        """Take over from a service that has been stopped."""
        self.liveness.note_leftovers(earlier.liveness, earlier._threads)
        self._discovery.succeed(earlier._discovery)

    def publish(self) -> None:
        self._publisher.publish(self._engine.rounds, self.configuration.quick_probes)
        self.liveness.note_published()

    def _sleep(self) -> None:
        # Not Event.wait, whose timeout follows the wall clock on Python 3.10.
        time.sleep(max(_SHORTEST_SLEEP_SECONDS, self._next_poll - time.monotonic()))

    def _sleep_after_failure(self) -> None:
        if self.liveness.is_failing("probe"):
            self._scheduler.mark(Work.QUICK_ROUND)
            self._stop.wait(min(_RETRY_SECONDS, float(self.configuration.settings.probes.interval)))

    def _loop(self, name: str, step: Callable[[], None], sleep: Callable[[], object]) -> threading.Thread:
        def repeat() -> None:
            while not self._stop.is_set():
                self._guarded(name, step)
                sleep()

        thread = threading.Thread(target=repeat, name=name, daemon=True)
        thread.start()
        return thread

    def _guarded(self, name: str, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception:
            if not self.liveness.is_failing(name):
                logger.exception("the %s loop failed, and goes on", name)
            self.liveness.note_outcome(name, failed=True)
        else:
            self.liveness.note_outcome(name, failed=False)

    def _watch(self) -> None:
        try:
            self._next_poll = time.monotonic() + min(_POLL_SECONDS, self._scheduler.tick())
            self._poll()
        finally:
            # A poll that fails still shows that the loop is alive, and a restart would not fix it.
            self.liveness.note_watched()

    def _poll(self) -> None:
        revision = self._store.revision
        scheduled = self._scheduler.take(Work.SAMPLE)
        if scheduled or revision != self._revision:
            self._revision = revision
            if not scheduled:
                self._scheduler.postpone_sample()
            try:
                self._store.examine()
                self._engine.host.observe(with_xid_events=True)
            finally:
                self._publish()
            self._wake_prober.set()
        elif self._engine.host.read_kernel_log():
            self._publish()
            self._wake_prober.set()

    def _probe(self) -> None:
        self._wake_prober.wait()
        self._wake_prober.clear()
        self._stop_round = threading.Event()
        if self._stop.is_set() or not self._engine.host.has_sampled:
            return
        with self.liveness.probing():
            self._run_what_is_due()
        # After every sample, not only a round: each answer to `status` leaves a megabyte behind too.
        trim_heap()

    def _run_what_is_due(self) -> None:
        # A round that comes due during a pause of the host waits for its end.
        scheduled = not self._engine.host.paused and self._scheduler.take(Work.QUICK_ROUND)
        gpus = self._quick.scheduled() if scheduled else self._quick.catching_up()
        plan = RoundPlan(stop=self._stop_round, unattended=True, backed_off=backed_off_cases)
        if gpus or scheduled:
            settings = self.configuration.settings.probes
            rotation = Rotation(next(self._round_numbers), settings.interval * (1 + settings.jitter))
            quick = replace(
                plan, probes=self.configuration.quick_probes, beside_idle_processes=True, rotation=rotation
            )
            inspect = scheduled or self._has_stack_warning()
            runs = self._engine.rounds.run(gpus, quick, inspect=inspect, on_change=self._publish_progress)
            self._quick.note(runs)
            self._full.review_again()
        if self._scheduler.take_burn() and not self._stop.is_set():
            run_scheduled_burn(self._engine, plan)
            self._publish_progress()
        if isolate_new_failures(self._engine, plan):
            self._publish()
        if not self._stop.is_set():
            self._full.run_what_is_due(plan, self._publish_progress)

    def _publish_progress(self) -> None:
        # A round over many busy GPUs starts no worker, and has no other sign of life.
        HEARTBEATS.beat()
        self._publish()

    def _has_stack_warning(self) -> bool:
        """Whether a stack check has a warning or worse.

        Whatever triggered an unscheduled round, such as a repaired driver, may have fixed that too.
        """
        with self._store.reading() as state:
            return any(
                each.source == "stack" and each.severity != "notice" for each in state.conditions.values()
            )

    def _follow_job_logs(self, patterns: tuple[str, ...]) -> None:
        watch = JobWatch(patterns, self._store, self._classifier)

        def poll() -> None:
            if watch.poll():
                self._publish()

        while not self._stop.is_set():
            self._guarded("job log", poll)
            time.sleep(_JOB_LOG_SECONDS)
        watch.close()

    def _publish_if_stalled(self) -> None:
        """Publish while the watch loop is stuck, so that old results still expire."""
        if self.liveness.seconds_since_watched() > _STALL_CHECK_SECONDS:
            self._publish()

    def _publish(self) -> None:
        if not self._stop.is_set():
            self.publish()
            self.has_published.set()
