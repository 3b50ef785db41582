"""What a release before the `layers` probe and the bit-for-bit checks stored, or was configured with."""

import contextlib

import pytest
from msgspec.structs import replace

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.model.results import Result
from gpuwatchd.model.snapshot import Run
from gpuwatchd.state.storage.database import Store
from gpuwatchd.upgrade.run_changes import RunComparison

EARLIER = Result(
    gpu="cpu",
    environment="lab",
    probe="attention",
    case="default-causal-bf16",
    outcome="pass",
    seed=1,
    tensor="grad_key",
    max_error=0.01,
    error_bound=0.1,
    error_ratio=0.1,
    peak_memory_bytes=100 << 20,
)


def changes(before, after):
    runs = (Run(gpu="cpu", environment="lab", results=(each,)) for each in (before, after))
    comparison = RunComparison(*runs, 1, 0.05, 0, ())
    return [change.kind for change in comparison.changes] + [gap.reason for gap in comparison.gaps]


@pytest.mark.parametrize(
    ("now", "kind"),
    [
        ({"tensor": "output", "error_ratio": 0.45}, "less_accurate"),
        ({"max_error": 0.05}, "less_accurate"),
        ({"peak_memory_bytes": 300 << 20}, "more_memory"),
    ],
)
def test_other_bounds_operands_and_buffers_are_no_change_of_the_stack(now, kind):
    assert changes(EARLIER, replace(EARLIER, revision=2, **now)) == []
    assert changes(replace(EARLIER, revision=2), replace(EARLIER, revision=2, **now)) == [kind]


def test_a_real_loss_of_accuracy_still_shows_across_revisions():
    assert changes(EARLIER, replace(EARLIER, revision=2, max_error=5.0)) == ["less_accurate"]


@pytest.mark.parametrize("key", ["gemm/sustained-fp8", "memory/patterns-int64"])
def test_a_case_that_chose_another_size_is_unchanged(key):
    probe, _, case = key.partition("/")
    before = replace(EARLIER, probe=probe, case=case, shape={"m": 1024})
    assert changes(before, replace(before, shape={"m": 2048}, peak_memory_bytes=400 << 20)) == []


@pytest.mark.parametrize(("revision", "health"), [(1, "healthy"), (2, "unknown")])
def test_a_busy_gpu_keeps_the_verdict_of_a_round_that_was_whole_when_it_ran(rig, revision, health):
    gpu = rig.add_nvidia()
    assert rig.check("--probe", "gemm", "--probe", "attention", "--probe", "cross_entropy")["exit"] == 0
    with contextlib.closing(Store(rig.state, HistorySettings())) as store, store.changing() as state:
        for key, record in state.probes.items():
            results = tuple(replace(each, revision=revision) for each in record.results)
            state.probes[key] = replace(record, results=results)
    gpu.start_job(rig.root.add_process(4242))
    assert (
        rig.daemon().until(lambda status: status["gpus"] and status["gpus"][0]["waiting"])["health"] == health
    )


def test_a_sites_own_probe_named_layers_keeps_its_name_and_its_level(rig):
    (script := rig.folder / "layers.py").touch()
    rig.settings["probe"] = [{"name": "layers", "script": str(script)}]
    assert {each["probe"] for each in rig.check()["results"]} == {"gemm", "attention", "cross_entropy"}
    assert rig.daemon().until_health("healthy")
    full = rig.check("--level", "full")
    assert [each["case"] for each in full["results"] if each["probe"] == "layers"] == ["script"]
