"""Provoking failures in real workers. No result is stored, so none counts against a GPU."""

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuwatchd.config.durations import Duration
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.engine.assembly import Engine
from gpuwatchd.engine.preflight import no_torch_error
from gpuwatchd.host.machine import boot_id
from gpuwatchd.isolate.links import with_linked
from gpuwatchd.isolate.on_request import chosen_gpus
from gpuwatchd.isolate.trials import BESIDE_IDLE_PROCESS, was_reset
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition, condition_key
from gpuwatchd.model.results import STARTUP
from gpuwatchd.probing.attempts import Attempt, AttemptReader
from gpuwatchd.probing.leases import Lease
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.worker_run import run_worker
from gpuwatchd.selftest.provocations import PROVOCATIONS, Detection, Provocation, judge_detection
from gpuwatchd.state.conditions.evidence import AlertTestRequested
from gpuwatchd.state.transaction import open_transaction

# The hang is certain, so there is no need to wait out a real deadline.
_HANG_DEADLINE = Duration(3)


def gpus_to_test(engine: Engine, names: Sequence[str]) -> list[Gpu]:
    """The GPUs named, or else one GPU, preferably one that is idle along with those linked to it."""
    gpus = chosen_gpus(engine.host, names)
    if not gpus:
        raise UsageError("no GPU here can be probed; `gpuwatchd check` says why")
    if names:
        return gpus
    idle = (
        gpu
        for gpu in gpus
        if all(map(engine.leases.is_free, with_linked(gpu, engine.host.gpus, engine.host.sample)))
    )
    return [next(idle, gpus[0])]


def selftest(engine: Engine, gpus: Sequence[Gpu], plan: RoundPlan) -> list[Detection]:
    detections: list[Detection] = []
    for gpu in gpus:
        group = with_linked(gpu, engine.host.gpus, engine.host.sample)
        with engine.leases.take(group, plan) as lease:
            lease.refusal = lease.refusal or (BESIDE_IDLE_PROCESS if lease.beside_idle_process else None)
            if lease.refusal and len(group) > 1:
                linked = ", ".join(each.id for each in group)
                lease.refusal += f" (a reset can take linked GPUs with it, so all of {linked} must be idle)"
            for environment in engine.configuration.environments:
                detections += _provoke_all(engine, group, environment, lease, plan)
    return detections


def raise_test_condition(engine: Engine, gpu: Gpu, duration: Duration) -> Condition:
    found = finding("selftest", gpu=gpu.id)
    with open_transaction(engine.store, boot_id(str(engine.configuration.sysroot))) as transaction:
        transaction.apply(AlertTestRequested(gpu.id, duration))
        condition = transaction.state.conditions[condition_key(found, "selftest")]
    engine.store.raise_if_unsaved()
    return condition


def _provoke_all(
    engine: Engine, group: Sequence[Gpu], environment: Environment, lease: Lease, plan: RoundPlan
) -> Iterator[Detection]:
    gpu = group[0]
    reader = AttemptReader(gpu, environment, plan.seed, engine.classifier)
    failed_start = None
    for provocation in PROVOCATIONS:
        if obstacle := lease.interruption() or failed_start:
            yield judge_detection(provocation, gpu, reader.blank(provocation.case), obstacle=obstacle)
            continue
        if plan.on_case:
            plan.on_case(gpu.id, environment.name, provocation.words)
        attempt, obstacle = _provoke(engine, group, reader, provocation, lease)
        evidence = attempt.diagnosis.evidence if attempt.diagnosis else ()
        detection = judge_detection(provocation, gpu, attempt.result, evidence, obstacle)
        failed_start = detection.note if attempt.result.case == STARTUP else None
        yield detection


def _provoke(
    engine: Engine, group: Sequence[Gpu], reader: AttemptReader, provocation: Provocation, lease: Lease
) -> tuple[Attempt, str | None]:
    """Run one provocation. Return the attempt, and the reason if it cannot be judged."""
    settings, case, started = engine.configuration.settings.probes, provocation.case, time.time()
    if provocation.name == "hang":
        settings = replace(settings, timeout=min(settings.timeout, _HANG_DEADLINE))
    run = run_worker(
        reader.environment, "probe", settings, lease, gpu=reader.gpu, cases=[case], seed=reader.seed
    )
    if not run.has_torch and len(engine.configuration.environments) == 1:
        raise no_torch_error([reader.environment])
    lease.note_survivors(run.survivors)
    # Read while we have the lease, so that our worker's faults are not mistaken for a user's.
    engine.host.read_kernel_log()
    if was_reset(engine.store, group, since=started):
        lease.refusal = lease.refusal or f"the kernel reported a hang or reset after {provocation.words}"
    attempts = reader.attempts(run, [case])
    stuck = "its worker will not die" if run.survivors else None
    return attempts[0] if attempts else Attempt(reader.blank(case)), run.interruption or stuck
