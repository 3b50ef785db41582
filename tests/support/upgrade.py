"""Made-up snapshots, and a lab whose stacks can be swapped."""

from msgspec.structs import asdict

from gpuwatchd.model.results import Result
from gpuwatchd.model.snapshot import Run, Snapshot, SnapshotFinding, SnapshotGpu, Timing

GPU = "0000:01:00.0"
STEADY = (1.0, 1.002, 0.998, 1.001, 0.999, 1.003, 0.997, 1.0)


def result(key="attention/default-causal-fp16", outcome="pass", **fields):
    probe, case = key.split("/")
    if outcome not in ("pass", "skipped"):
        fields = {"repeated": True, "cause": "hsa_exception", "message": "it aborted", **fields}
    return Result(
        gpu=GPU, environment="lab", probe=probe, case=case, outcome=outcome, **{"seed": 1, **fields}
    )


def timing(seconds=STEADY, key="gemm/throughput-bf16", side=1024, **fields):
    plain = result(key, shape=dict.fromkeys("mnk", side), flops_per_second=2 * side**3 / seconds[0], **fields)
    return Timing(**asdict(plain), seconds=tuple(seconds))


def run(*results, gpu=GPU, environment="lab", **fields):
    """One case that passes, and then `results`. A timing brings its case along."""
    timings = tuple(each for each in results if isinstance(each, Timing))
    plain = [result("cross_entropy/vocab16-fp32"), *(result(each.key) for each in timings)]
    plain += (each for each in results if each not in timings)
    return Run(gpu=gpu, environment=environment, results=tuple(plain), timings=timings, **fields)


def card(address=GPU, **fields):
    return SnapshotGpu(
        **{"id": address, "vendor": "nvidia", "name": "A100", "uuid": f"GPU-{address}", **fields}
    )


def found(cause, severity="warning", **fields):
    words = {"blame": "hardware", "summary": "it is so", "advice": "act", "source": "telemetry", "gpu": GPU}
    return SnapshotFinding(cause=cause, severity=severity, **(words | fields))


def snapshot(*runs, **fields):
    runs = runs or (run(),)
    defaults = {
        "name": "made-up",
        "host": "node1",
        "taken": 1_700_000_000,
        "gpuwatchd": "0",
        "probes": ("gemm", "attention", "cross_entropy"),
        "stack": {"kernel": "6.8"},
        "environments": {each.environment: {"torch": "2.6.0"} for each in runs},
        "gpus": tuple(card(address) for address in dict.fromkeys(each.gpu for each in runs)),
        "findings": (),
    }
    return Snapshot(**(defaults | fields), runs=runs)


def slowed(factor, seconds=STEADY):
    return [each * factor for each in seconds]


def kinds(comparison):
    """Of the command's JSON."""
    return {(change["kind"], change["probe"], change["case"]) for change in comparison["changes"]}


def scripted_stack(lab, name):
    """Give `lab` a scripted environment, with every case enabled and the fewest timing workers allowed."""
    lab.settings["silence"] = []
    lab.configure("upgrade", workers=8)
    lab.configure("isolate", automatic=False)
    return lab.script_workers(name)
