"""The full level's probes pass on the real torch and transformers, and catch planted errors."""

import importlib
import math
from dataclasses import replace

import pytest
import torch

from gpuwatchd.worker.cases import COMPILE, FULL_PROBES, cases_of
from gpuwatchd.worker.device import Device
from gpuwatchd.worker.operator_trace import last_operator
from gpuwatchd.worker.session import run_case
from gpuwatchd.worker.tracing import Tracer
from tests.unit.worker.test_detection import Replace, Tamper

pytestmark = pytest.mark.slow

CASES = {case.key: case for probe in FULL_PROBES for case in cases_of(probe, small=True)}
ATTENTION = "scaled_dot_product_attention"
FUSED = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def run(key, *, seed=1, shape=None, backend=None, dtype=None, **options):
    case = CASES[key]
    changes = {"shape": case.shape | (shape or {}), "backend": backend or case.backend}
    return run_case(replace(case, **changes, dtype=dtype or case.dtype, options=options), Device(), seed)


def wrong_tensor(result):
    assert result["outcome"] == "wrong_result", result
    return result["mismatch"]["tensor"]


def only_below_float64(change):
    """Leaves the float64 reference unchanged, which shares the CPU with the work under test."""
    return lambda output, _: output.dtype == torch.float64 or change(output)


@pytest.mark.parametrize("probe", ["memory", "transfer", "encoder", "decoder", "train_step"])
def test_every_case_passes_well_within_its_bound(probe):
    for case in cases_of(probe, small=True):
        if case.variant != COMPILE:
            result = run(case.key)
            assert result["outcome"] == "pass", (case.key, result)
            assert result["error_ratio"] < 0.5, case.key
            assert bool(result["bytes_per_second"]) == (probe in ("memory", "transfer"))


def test_a_flipped_bit_in_memory_is_reported_with_its_address():
    def flip(block, call):
        # The inversion of the third block.
        if call == 2:
            block[5] ^= 1 << 40

    with Tamper(["bitwise_not_"], flip):
        mismatch = run("memory/patterns-int64")["mismatch"]
    assert mismatch["index"] == [2 * (4 << 20) // 8 + 5]
    assert int(mismatch["expected_bits"], 16) ^ int(mismatch["actual_bits"], 16) == 1 << 40


def test_two_addresses_that_share_their_cells_are_caught():
    blocks = []

    def aliased(empty, *args, **kwargs):
        blocks.append(blocks[0] if len(blocks) == 6 else empty(*args, **kwargs))
        return blocks[-1]

    with Replace("empty", aliased):
        assert run("memory/patterns-int64")["mismatch"]["index"] == [0]


def test_a_pattern_that_is_miscomputed_the_same_way_twice_is_caught():
    with Tamper(["arange"], lambda ramp, _: ramp.zero_()):
        assert wrong_tensor(run("memory/patterns-int64")) == "word"


@pytest.mark.parametrize(("free_mib", "outcome", "mib"), [(200, "pass", 32), (64, "skipped", None)])
def test_the_whole_of_a_cpus_memory_is_a_part_of_what_is_free(monkeypatch, free_mib, outcome, mib):
    monkeypatch.setattr("gpuwatchd.worker.capacity.host_available_bytes", lambda: free_mib << 20)
    (case,) = cases_of("memory", small=True, whole_memory=True)
    result = run_case(case, Device(), 1)
    assert (result["outcome"], result.get("shape", {}).get("mib")) == (outcome, mib)


@pytest.mark.parametrize(("blocks", "outcome", "mib"), [(7, "pass", 12), (3, "error", None)])
def test_memory_that_runs_out_is_an_error_only_when_far_short(blocks, outcome, mib):
    left = iter(range(blocks))

    def scarce(empty, *args, **kwargs):
        if next(left, None) is None:
            raise RuntimeError("HIP out of memory")
        return empty(*args, **kwargs)

    with Replace("empty", scarce):
        result = run("memory/patterns-int64")
    assert (result["outcome"], result.get("shape", {}).get("mib")) == (outcome, mib)


@pytest.mark.parametrize("direction", ["device", "host"])
def test_a_copy_that_never_arrives_is_caught(direction):
    copies = []

    def lose_the_last(copy, destination, *args, **kwargs):
        copies.append(destination)
        return destination if len(copies) == 4 else copy(destination, *args, **kwargs)

    with Replace("copy_", lose_the_last):
        assert wrong_tensor(run(f"transfer/to_{direction}_pageable-int64")) == f"copy to the {direction}"


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_wrong_attention_in_the_last_of_2050_texts_is_caught(dtype):
    with Tamper([FUSED], lambda output, _: output[2049:].neg_()):
        result = run(f"encoder/default-many_short-{dtype}")
    assert (wrong_tensor(result), result["mismatch"]["index"][0]) == ("hidden_states", 2049)


@pytest.mark.parametrize(
    "key",
    ["encoder/default-long_padded-bf16", "decoder/default-llama-bf16", "train_step/default-masked_lm-fp16"],
)
def test_attention_that_ignores_its_mask_is_caught(key):
    def unmasked(attend, *args, **kwargs):
        return attend(*args, **kwargs | {"attn_mask": None})

    with Replace(ATTENTION, unmasked):
        wrong_tensor(run(key))


def test_the_long_batch_engages_the_sliding_window():
    def without_window(attend, *args, attn_mask, **kwargs):
        return attend(*args, attn_mask=attn_mask.any(-2, keepdim=True), **kwargs)

    with Replace(ATTENTION, without_window):
        wrong_tensor(run("encoder/default-long_padded-bf16"))
        assert run("encoder/default-many_short-fp32")["outcome"] == "pass"


@pytest.mark.parametrize("key", ["encoder/eager-many_short-fp32", "decoder/eager-gpt2-fp32"])
def test_products_that_are_a_thousandth_off_are_caught_in_fp32(key):
    with Tamper(["mm", "addmm"], only_below_float64(lambda output: output.mul_(1.001))):
        wrong_tensor(run(key))


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_fault_that_only_cached_generation_meets_is_caught(model):
    # One new token, whose two grouped heads transformers may lay out as two rows.
    with Tamper([FUSED], lambda output, _: output.shape[2] <= 2 and output.mul_(1.01)):
        assert wrong_tensor(run(f"decoder/default-{model}-fp32")) == "cached_logits"


@pytest.mark.parametrize(("dtype", "factor"), [("fp32", 1.01), ("fp16", 1.2), ("bf16", -1)])
def test_a_wrong_gradient_is_caught(dtype, factor):
    with Tamper([f"{FUSED}_backward"], lambda gradient, _: gradient.mul_(factor)):
        assert wrong_tensor(run(f"train_step/default-masked_lm-{dtype}")).startswith("grad of")


def test_a_loss_that_counts_the_ignored_labels_is_caught():
    with Replace("cross_entropy", lambda loss, logits, labels, **kw: loss(logits, labels.clamp(min=0), **kw)):
        assert wrong_tensor(run("train_step/default-masked_lm-fp32")) == "loss"
        assert wrong_tensor(run("train_step/default-trainer-fp32")) == "loss"


@pytest.mark.parametrize(
    ("variant", "good_steps", "tensor"),
    [("masked_lm", 0, "update"), ("masked_lm", 1, "last_loss"), ("trainer", 0, "the next loss")],
)
def test_an_optimizer_that_climbs_is_caught(monkeypatch, variant, good_steps, tensor):
    real_step, steps = torch.optim.AdamW.step, []

    def step(optimizer, closure=None):
        steps.append(optimizer)
        if len(steps) > good_steps:
            for group in optimizer.param_groups:
                group["maximize"] = True
                optimizer.state.clear()
        return real_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    assert wrong_tensor(run(f"train_step/default-{variant}-fp32")) == tensor


def test_a_loss_scaler_that_misses_an_overflow_is_caught():
    def blind(check, gradients, found, scale):
        check(gradients, found.clone(), scale)

    with Replace("_amp_foreach_non_finite_check_and_unscale_", blind):
        assert wrong_tensor(run("train_step/default-masked_lm-fp16")) == "a step that overflowed"


@pytest.mark.parametrize(
    ("owner", "function", "part"),
    [
        (torch, "set_rng_state", "generator"),
        (torch.optim.AdamW, "load_state_dict", "optimizer"),
        (torch.nn.Module, "load_state_dict", "model"),
    ],
)
def test_a_checkpoint_that_restores_only_in_part_is_caught(monkeypatch, owner, function, part):
    monkeypatch.setattr(owner, function, lambda *_: None)
    assert wrong_tensor(run("train_step/default-checkpoint-fp32")) == f"the restored state of the {part}"


@pytest.mark.parametrize(("batch", "tokens"), [(1, 2), (2, 3), (7, 2), (3, 9)])
def test_any_batch_and_length_passes(batch, tokens):
    for key, case in CASES.items():
        attention = case.probe == "attention" and case.backend in ("math", "flash")
        model = "tokens" in case.shape and key.count("default") and case.variant != COMPILE
        # Each dtype of a model runs at one of the shapes.
        if attention or (model and case.dtype == {1: "bf16", 2: "fp16"}.get(batch, "fp32")):
            result = run(key, shape={"batch": batch, "tokens": tokens})
            assert result["outcome"] == "pass", (key, result)


def test_a_single_row_or_element_passes():
    keys = [key for key in CASES if key.startswith(("gemm/random", "gemm/exact", "cross_entropy/vocab16"))]
    # A CPU has no TF32, and 8-bit products take no such sizes.
    keys = [key for key in keys if not key.endswith(("tf32", "int8", "fp8"))]
    for seed in range(20):
        for key in keys:
            shape = {"batch": 1} if key.startswith("cross") else {"m": 1, "n": 1, "k": 1 + 12 * seed}
            assert run(key, seed=seed, shape=shape)["outcome"] == "pass", (key, seed)


@pytest.mark.parametrize("key", ["attention/default-many_short-fp32", "encoder/default-many_short-fp32"])
def test_the_last_text_of_a_batch_that_ends_within_a_tile_is_checked(key):
    with Tamper([FUSED], lambda output, _: output[12:].fill_(math.nan)):
        assert run(key, shape={"batch": 13})["mismatch"]["index"][0] == 12


@pytest.mark.parametrize(
    "key",
    ["encoder/default-many_short-fp32", "decoder/default-gpt2-fp32", "train_step/default-masked_lm-fp32"],
)
def test_a_model_runs_the_attention_that_its_case_names(key):
    def fused_calls(backend):
        with Tamper([FUSED], lambda *_: None) as watcher:
            assert run(key, backend=backend, shape={"batch": 2})["outcome"] == "pass"
        return watcher.calls > 0

    assert [fused_calls(name) for name in ("default", "flash", "math", "eager")] == [True, True, False, False]
    assert run(key, backend="efficient")["outcome"] == "skipped"


@pytest.mark.parametrize(
    "key", ["attention/default-padded-fp32", "encoder/default-many_short-fp32", "decoder/default-llama-fp32"]
)
def test_without_a_mask_attention_is_given_none(key):
    masks = []

    def spy(attend, *args, **kwargs):
        masks.append(kwargs.get("attn_mask"))
        return attend(*args, **kwargs)

    with Replace(ATTENTION, spy):
        assert run(key, mask=False)["outcome"] == "pass"
    assert set(masks) == {None}


def test_a_cpu_has_no_blas_backend_to_choose():
    assert run("gemm/exact_plain-fp32", blas="cublaslt")["outcome"] == "skipped"


def test_without_a_compiler_only_compiling_is_skipped(monkeypatch):
    monkeypatch.setenv("CXX", "/nowhere/g++")
    assert run("train_step/default-compile-fp32")["message"] == "no compiler: /nowhere/g++ is not on the PATH"
    assert run("encoder/default-long_padded-fp32", compile=True)["message"].startswith("no compiler")
    assert run("train_step/default-compile-fp32", compile=False)["outcome"] == "pass"


@pytest.mark.parametrize(
    "key",
    ["encoder/default-long_padded-bf16", "decoder/eager-llama-fp32", "train_step/default-masked_lm-fp16"],
)
def test_a_trace_suspects_no_operator_of_a_healthy_run(key, capfd):
    case, device = CASES[key], Device()
    tracer = Tracer(device)
    with tracer:
        importlib.import_module(f"gpuwatchd.worker.probes.{case.probe}").run(case, device, 1)
    assert "aten.mm(" in capfd.readouterr().err
    assert last_operator(tracer.conclusion("wrong_result")) is None


@pytest.mark.parametrize(
    ("operator", "factor", "name"),
    [
        ("gelu", 1.01, "aten.gelu(fp32[3, 192, 96])"),
        ("native_layer_norm", math.nan, "aten.native_layer_norm(fp32[3, 192, 64], fp32[64])"),
        (FUSED, 1.01, f"aten.{FUSED}(fp32[3, 1, 192, 64], "),
    ],
)
def test_a_trace_names_the_first_operator_that_goes_wrong(operator, factor, name, capfd):
    with Tamper([operator], only_below_float64(lambda output: output.mul_(factor))):
        wrong_tensor(run("encoder/default-long_padded-fp32", trace=True))
    assert last_operator(capfd.readouterr().err).startswith(name)


def test_a_trace_names_the_operator_that_raised():
    def fail(output, _):
        raise RuntimeError("HIP error: invalid argument")

    with Tamper([FUSED], fail):
        result = run("decoder/default-gpt2-fp32", trace=True)
    assert last_operator(result["traceback"]).startswith(f"aten.{FUSED}(fp32[3, 4, 24, 64]")
