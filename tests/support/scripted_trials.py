"""Isolations in which a function of each setup stands for the worker."""

from gpuwatchd.isolate.conclusion import conclude
from gpuwatchd.isolate.context import Setup, TrialContext
from gpuwatchd.isolate.evidence import Evidence, Observation
from gpuwatchd.isolate.search import next_trials
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.results import STARTUP, Result
from gpuwatchd.worker.cases import cases_of

_ENDINGS = {
    "pass": ("pass", None),
    "skip": ("skipped", None),
    "abort": ("crash", "hsa_exception"),
    "fault": ("error", "illegal_memory_access"),
    "wrong": ("wrong_result", "wrong_result"),
    "oom": ("error", "out_of_memory"),
    "no_start": ("error", "library_missing"),
}


def gpu(number, name="MI210", **details):
    fields = {"id": f"0000:{number:02x}:00.0", "vendor": "amd", "arch": "gfx90a", "selector": str(number)}
    return Gpu(name=name, **fields | details)


def environment(name, **variables):
    return Environment(name=name, kind="python", argv=(f"/srv/{name}/bin/python",), variables=variables)


def case_named(key, small=False):
    return next(case for case in cases_of(key.partition("/")[0], small=small) if case.key == key)


A, B, C = gpu(1), gpu(2), gpu(3)
LAB, OLD = environment("lab"), environment("old", HSA_OVERRIDE_GFX_VERSION="11.0.0", HF_TOKEN="hf_private")
MANY_SHORT = case_named("attention/default-many_short-fp32")


def result(setup, ending, **details):
    outcome, cause = _ENDINGS[ending]
    return Result(
        gpu=setup.gpu.id,
        environment=setup.environment.name,
        probe=setup.case.probe,
        case=STARTUP if ending == "no_start" else setup.case.name,
        outcome=outcome,
        cause=cause,
        **{"seed": 7, "message": ending} | details,
    )


def context(gpus=(A,), environments=(LAB,), case=MANY_SHORT, failure="abort", peers=(), **details):
    start = Setup(gpus[0], environments[0], case, peers)
    return TrialContext(
        start=start, failure=result(start, failure), gpus=gpus, environments=environments, **details
    )


def gather(context, behave, trials=200):
    evidence = Evidence(context)
    for step in next_trials(evidence):
        if len(evidence.observations) == trials:
            assert trials < 200, "the search does not end"
            break
        operator = "aten.bmm(fp32[8, 4])" if step.factor == "trace" else None
        evidence.observations.append(Observation(step, result(step.setup, behave(step.setup)), 1.0, operator))
    return evidence


def isolate(context, behave, trials=200):
    return conclude(gather(context, behave, trials))


def when(test, ending="abort"):
    """Fails wherever `test` holds, but for the CPU of a machine with GPUs."""
    return lambda setup: ending if setup.gpu != CPU and test(setup) else "pass"


def fused_above(batch):
    return when(lambda s: s.case.backend not in ("math", "eager") and s.case.shape["batch"] > batch)
