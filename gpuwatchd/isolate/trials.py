"""Running trials: each in a fresh worker, on idle GPUs, and no further once one has hung."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatchd.config.durations import Duration
from gpuwatchd.diagnosis.silences import reason_to_skip
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.isolate.context import Setup, Step, TrialContext
from gpuwatchd.isolate.evidence import Evidence, Observation
from gpuwatchd.isolate.links import with_linked
from gpuwatchd.isolate.search import next_trials
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import Result
from gpuwatchd.probing.attempts import AttemptReader
from gpuwatchd.probing.leases import Lease
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.worker_run import WorkerRun, run_worker
from gpuwatchd.state.storage.database import Store
from gpuwatchd.worker.operator_trace import last_operator

BESIDE_IDLE_PROCESS = "another process holds the GPU"
_SERIALISED = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "HIP_LAUNCH_BLOCKING": "1",
    "AMD_SERIALIZE_KERNEL": "3",
    "AMD_SERIALIZE_COPY": "3",
}
# A trial on the CPU has no lease on any GPU, and libraries use one if they see one.
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
_RESETS = ("gpu_hang", "gpu_lost", "firmware_error")
# Two isolations may each wait for the other's GPU.
_CONTROL_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Budget:
    """The most trials and time that one isolation may use."""

    trials: int
    time: Duration


@dataclass(frozen=True)
class Hang:
    """A trial that hung, reset the GPU or left a worker that cannot be killed."""

    setup: Setup
    result: Result
    what: str
    # The worker outlived SIGKILL.
    wedged: bool


class Trials:
    """Runs the trials for one failure and collects their evidence.

    With `needs_linked_idle`, the GPUs linked with a trial's must be idle too.
    """

    def __init__(
        self,
        engine: Engine,
        context: TrialContext,
        plan: RoundPlan,
        *,
        needs_linked_idle: bool,
        on_trial: Callable[[int, Step], None],
    ) -> None:
        self.evidence = Evidence(context)
        self.workers = 0
        # Why the trials ended early, and whether that was because the GPU had to be given up.
        self.stopped: str | None = None
        self.interrupted = False
        self.hang: Hang | None = None
        self._engine = engine
        self._plan = plan
        self._needs_linked_idle = needs_linked_idle
        self._on_trial = on_trial
        self._began = time.time()
        self._held = contextlib.ExitStack()
        self._lease: Lease | None = None
        self._leased_gpus: set[str] = set()

    def run(self, budget: Budget) -> None:
        deadline = time.monotonic() + budget.time
        with self._held:
            for step in next_trials(self.evidence):
                if self.workers >= budget.trials:
                    self.stopped = f"the budget of {budget.trials} trials ran out"
                elif self.workers and time.monotonic() >= deadline:
                    self.stopped = f"the budget of {budget.time} ran out"
                else:
                    self._try(step)
                if self.stopped:
                    return

    def _try(self, step: Step) -> None:
        setup, context = step.setup, self.evidence.context
        seed = self._plan.seed if context.failure.seed is None else context.failure.seed
        reader = AttemptReader(setup.gpu, _environment_for(step), seed, self._engine.classifier)
        if skip_reason := self._skip_reason(setup):
            self.stopped = f"the case is {skip_reason}" if setup == context.start else None
            self._skip(step, reader, skip_reason)
            return
        lease = self._lease_on(setup)
        if isinstance(lease, str):
            self._give_way(step, reader, lease)
            return
        self.workers += 1
        self._on_trial(self.workers, step)
        started = time.monotonic()
        run = run_worker(
            reader.environment,
            "probe",
            self._engine.configuration.settings.probes,
            lease,
            gpu=setup.gpu,
            peers=setup.peers,
            cases=[setup.case],
            seed=seed,
            free_bytes=lease.free_bytes.get(setup.gpu.id),
        )
        self._weigh(step, reader, run, lease, time.monotonic() - started)

    def _weigh(self, step: Step, reader: AttemptReader, run: WorkerRun, lease: Lease, seconds: float) -> None:
        setup = step.setup
        attempts = reader.attempts(run, [setup.case])
        result = attempts[0].result if attempts else reader.blank(setup.case)
        # A job that has just arrived explains a failure, which is then no evidence.
        interruption = run.interruption or (lease.interruption() if result.failed else None)
        lease.note_survivors(run.survivors)
        if what := self._harm(step, run, result):
            self.hang = Hang(setup, result, what, wedged=bool(run.survivors))
            self.stopped = f"trial {self.workers} ({step.change}) {what}"
        elif interruption:
            self._give_way(step, reader, interruption)
            return
        operator = last_operator(run.output) if step.factor == "trace" else None
        self.evidence.observations.append(Observation(step, result, seconds, operator))

    def _harm(self, step: Step, run: WorkerRun, result: Result) -> str | None:
        # Read while we have the lease, so that our worker's faults are not mistaken for a user's.
        self._engine.host.read_kernel_log()
        if was_reset(
            self._engine.store,
            [self.evidence.context.start.gpu, *self._gpus_of(step.setup)],
            since=self._began,
        ):
            return "reset the GPU"
        if run.survivors:
            return "left a worker that will not die"
        # Another environment may be slow to import torch, and the CPU slow in a GPU's shapes.
        merely_slow = step.factor == "cpu" or (step.factor == "environment" and run.software is None)
        hung = result.outcome == "timeout" or result.cause == "gpu_hang"
        return "hung" if hung and not merely_slow else None

    def _skip_reason(self, setup: Setup) -> str | None:
        gpu, name, key = setup.gpu, setup.environment.name, setup.case.key
        ids = {each.id for each in (gpu, *setup.peers)}
        with self._engine.store.reading() as state:
            if any(
                each.suspends and each.gpu in ids and each.environment == name and key in each.cases
                for each in state.conditions.values()
            ):
                return f"suspended for hanging the GPU, until `gpuwatchd clear --gpu {gpu.id}`"
        return reason_to_skip(self._engine.configuration.settings.silence, gpu, name, key)

    def _gpus_of(self, setup: Setup) -> list[Gpu]:
        used = [setup.gpu, *setup.peers]
        if not self._needs_linked_idle:
            return used
        engine = self._engine
        linked = (each for gpu in used for each in with_linked(gpu, engine.host.gpus, engine.host.sample))
        return list({gpu.id: gpu for gpu in linked}.values())

    def _lease_on(self, setup: Setup) -> Lease | str:
        """The lease on the setup's GPUs, or why there is none.

        It is kept across trials, because it knows which exiting workers are ours.
        """
        gpus = self._gpus_of(setup)
        ids = {gpu.id for gpu in gpus}
        if self._lease and ids <= self._leased_gpus:
            return self._lease.interruption() or self._lease
        if ids & self._leased_gpus:
            self._release()
        plan = self._plan
        if self._lease:
            plan = dataclasses.replace(plan, wait_seconds=min(plan.wait_seconds, _CONTROL_TIMEOUT_SECONDS))
        with contextlib.ExitStack() as taking:
            lease = taking.enter_context(self._engine.leases.take(gpus, plan))
            if lease.refusal or lease.beside_idle_process:
                return lease.refusal or BESIDE_IDLE_PROCESS
            self._release()
            self._held.enter_context(taking.pop_all())
        self._lease, self._leased_gpus = lease, ids
        return lease

    def _release(self) -> None:
        self._held.close()
        self._lease, self._leased_gpus = None, set()

    def _give_way(self, step: Step, reader: AttemptReader, reason: str) -> None:
        """Skip a control whose GPU is busy. Stop if the failing GPU is the busy one, or if told to stop."""
        if step.setup.gpu == self.evidence.context.start.gpu or self._plan.stop.is_set():
            self.stopped, self.interrupted = f"the GPU had to be left alone ({reason})", True
        else:
            self._skip(step, reader, reason)

    def _skip(self, step: Step, reader: AttemptReader, reason: str) -> None:
        if not self.stopped:
            result = replace(reader.blank(step.setup.case), message=reason)
            self.evidence.observations.append(Observation(step, result))


def was_reset(store: Store, gpus: Sequence[Gpu], *, since: float) -> bool:
    cards = {None, *(gpu.pci_address for gpu in gpus)}
    with store.reading() as state:
        return any(
            each.source == "kernel"
            and each.cause in _RESETS
            and each.gpu in cards
            and each.last_seen >= since
            for each in state.conditions.values()
        )


def _environment_for(step: Step) -> Environment:
    environment = step.setup.environment
    extra = {"trace": _SERIALISED, "cpu": _NO_GPU}.get(step.factor, {})
    return replace(environment, variables=environment.variables | extra)
