"""Faults of the kinds that real GPUs show are caught and described, and sound kernels' habits are not."""

import random
from dataclasses import replace

import pytest
import torch

from gpuwatchd.worker.cases import LAYERS, REPEAT_SECONDS
from gpuwatchd.worker.checks import bits
from gpuwatchd.worker.checks.differences import difference
from gpuwatchd.worker.device import Device
from gpuwatchd.worker.session import run_case
from tests.support.doubles import silicon
from tests.unit.worker.test_detection import CASES, PRODUCTS, Replace, Tamper, one_thread, run  # noqa: F401

FUSED = "_scaled_dot_product_flash_attention_for_cpu"
FORMATS = {"fp32": 32, "fp16": 16, "bf16": 16, "fp64": 64, "int8": 8, "fp8": 8}
GEMM = [key for key in CASES if key.startswith("gemm") and "tf32" not in key]
LAYER_OPERATORS = {
    "layer_norm": "native_layer_norm",
    "rms_norm": "rsqrt",
    "softmax": "_softmax",
    "gelu": "gelu",
    "embedding": "embedding",
    "reduction": "sum",
    "convolution": "convolution",
}


def caught(fault, dtype):
    with fault:
        return any(run(key)["outcome"] == "wrong_result" for key in GEMM if key.endswith(dtype))


def flip_once(operators, call, bit=0):
    def flip(output, number):
        if number == call:
            bits(output)[(-1,) * output.dim()] ^= 1 << bit

    return Tamper(operators, flip)


def test_every_product_under_torch_is_counted_and_verified():
    device = Device()
    with silicon.Fault() as counter:
        results = [run_case(CASES[key], device, 1) for key in GEMM]
    assert {result["outcome"] for result in results} == {"pass"}
    verified = sum(result["flops_verified"] for result in results)
    assert verified == sum(result["flops_executed"] for result in results)
    assert 0.9999 * counter.flops < verified <= counter.flops


@pytest.mark.parametrize("call", [0, 1, 2, 3, 4, 6])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp64"])
def test_the_lowest_bit_of_a_warm_up_or_a_timed_call_is_checked(dtype, call):
    with flip_once(PRODUCTS, call):
        result = run(f"gemm/{'sustained' if dtype == 'fp64' else 'throughput'}-{dtype}")
    mismatch = result["mismatch"]
    assert (mismatch["repeat"], mismatch["wrong_elements"], mismatch["wrong_bits"]) == (call, 1, [0])
    assert result["wrong_calls"] == 1


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_stuck_bit_in_one_tile_is_caught(dtype):
    chance, width = random.Random(dtype), FORMATS[dtype]
    for bit in (0, 1, width // 2, width - 1):
        for value in (0, 1):
            corner = [chance.randrange(0, 128, silicon.TILE) for _ in range(2)]
            assert caught(silicon.StuckOutputBit("cpu", corner, bit, value), dtype), (bit, value)
            for side in (0, 1):
                assert caught(silicon.StuckOperandBit("cpu", corner, side, bit, value), dtype), (
                    side,
                    bit,
                    value,
                )


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [("bf16", (-126, -119)), ("bf16", (120, 127)), ("fp32", (40, 47)), ("fp16", (15, 15))],
)
@pytest.mark.parametrize("side", [0, 1])
def test_a_fault_for_a_range_of_exponents_is_caught(dtype, exponents, side):
    assert caught(silicon.ExponentRange("cpu", (16, 0), side, 0, *exponents), dtype)


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [("bf16", 2, 2), ("bf16", 5, 5), ("fp16", 5, 5), ("fp32", 11, 11), ("fp8", 3, 3)],
)
def test_a_multiplier_that_loses_a_partial_product_is_caught(dtype, left, right):
    assert caught(silicon.LostPartialProduct("cpu", (16, 16), left, right), dtype)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_stuck_bit_in_one_heads_queries_is_caught(dtype):
    def misread(attend, query, *others, **options):
        query = query.clone()
        silicon.stick(query[0, -1], 0, 0)
        return attend(query, *others, **options)

    with Replace("scaled_dot_product_attention", misread):
        assert run(f"attention/default-throughput-{dtype}")["mismatch"]["method"] == "sharp_scores"


def test_a_burst_in_the_low_bits_of_fp32_is_caught():
    def burst(output, call):
        if call == 2:
            bits(output)[16:32, 8:16] ^= torch.randint(1, 16, (16, 8), dtype=torch.int32)

    with Tamper(PRODUCTS, burst):
        assert run("gemm/random_plain-fp32")["mismatch"]["extent"] == [[16, 31], [8, 15]]


def test_a_stuck_bit_that_only_dense_sums_set_is_caught_by_the_other_tiles():
    def stick_in_dense_products(multiply, left, right):
        output = multiply(left, right)
        if left.count_nonzero() + right.count_nonzero() > 1.5 * left.numel():
            silicon.stick(output[32:48, 48:64], 0, 1)
        return output

    with Replace("matmul", stick_in_dense_products):
        mismatch = run("gemm/throughput-fp32")["mismatch"]
    assert (mismatch["method"], mismatch["pattern"], mismatch["wrong_bits"]) == ("tiles", "block", [0])
    assert mismatch["extent"] == [[32, 47], [48, 63]]


def test_a_kernel_that_stops_writing_does_not_inherit_the_right_answer():
    outputs = []

    def stop_writing(multiply, left, right):
        if len(outputs) == 2:
            return outputs[1]
        outputs.append(multiply(left, right))
        return outputs[-1]

    for key in ("gemm/exact_plain-bf16", "gemm/random_plain-bf16"):
        outputs.clear()
        with Replace("matmul", stop_writing):
            assert run(key)["outcome"] == "wrong_result"


@pytest.mark.parametrize("factor", [1.02, 1.005])
@pytest.mark.parametrize("pattern", ["causal", "padded", "many_short", "masked_decode", "throughput"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_one_head_that_is_slightly_off_is_caught(dtype, pattern, factor):
    with silicon.WrongHead(sequence=1, head=1, factor=factor):
        assert run(f"attention/default-{pattern}-{dtype}")["outcome"] == "wrong_result"


def test_a_head_that_is_off_only_for_real_scores_is_caught():
    def spoil(attend, query, *others, **options):
        output = attend(query, *others, **options)
        if query.any():
            output[-1, -1] *= 1.02
        return output

    with Replace("scaled_dot_product_attention", spoil):
        assert run("attention/default-throughput-bf16")["mismatch"]["method"] == "tiles"


@pytest.mark.parametrize("call", range(4))
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_lowest_bit_of_any_forward_pass_is_checked(dtype, call):
    with flip_once([FUSED], call):
        mismatch = run(f"attention/flash-sliding_window-{dtype}")["mismatch"]
    assert (mismatch["repeat"], mismatch["method"], mismatch["wrong_bits"]) == (call, "repeats", [0])


@pytest.mark.parametrize(
    ("key", "operator"),
    [
        ("gemm/random_plain-bf16", "mm"),
        ("attention/flash-causal-bf16", FUSED),
        ("layers/layer_norm-bf16", "native_layer_norm"),
    ],
)
def test_a_flip_in_every_call_does_not_pass_for_another_order_of_summation(key, operator):
    chance = random.Random(1)

    def flip(output, _):
        bits(output)[tuple(map(chance.randrange, output.shape))] ^= 1

    with Tamper([operator], flip):
        assert run(key)["outcome"] == "wrong_result"


def test_one_small_burst_does_not_pass_for_it_either():
    def burst(output, call):
        if call == 2:
            output[16:32, 16:32] *= 1.004

    with Tamper(PRODUCTS, burst):
        assert run("gemm/random_plain-bf16")["mismatch"]["pattern"] == "block"


def test_a_small_row_has_a_bound_of_its_own():
    def spoil_the_smallest_row(multiply, left, right):
        output = multiply(left, right)
        output[left.abs().amax(-1).argmin()] *= 1.2
        return output

    with Replace("matmul", spoil_the_smallest_row):
        assert run("gemm/random_plain-bf16")["mismatch"]["pattern"] == "row"


def test_bf16_attention_that_is_five_percent_off_everywhere_is_caught():
    with Tamper([FUSED], lambda output, _: output.mul_(1.05)):
        assert run("attention/flash-causal-bf16")["mismatch"]["method"] == "bound"


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_wrong_layer_is_caught(layer, dtype):
    def spoil(output, _):
        if output.dtype != torch.float64 and output.dim():
            output.mul_(1.25)

    with Tamper([LAYER_OPERATORS[layer]], spoil):
        assert run(f"layers/{layer}-{dtype}")["mismatch"]["tensor"] == "output"


@pytest.mark.parametrize(
    ("layer", "operator", "tensor"),
    [
        ("layer_norm", "native_layer_norm_backward", "grad_input"),
        ("softmax", "_softmax_backward_data", "grad_input"),
        ("gelu", "gelu_backward", "grad_input"),
        ("embedding", "embedding_dense_backward", "grad_table"),
        ("convolution", "convolution_backward", "grad_input"),
    ],
)
def test_a_wrong_gradient_of_a_layer_is_caught(layer, operator, tensor):
    with Tamper([operator], lambda output, _: output.mul_(1.02)):
        assert run(f"layers/{layer}-fp32")["mismatch"]["tensor"] == tensor


@pytest.mark.parametrize("layer", ["layer_norm", "softmax", "gelu", "embedding"])
def test_the_lowest_bit_of_a_layer_is_checked(layer):
    with flip_once([LAYER_OPERATORS[layer]], 1):
        assert run(f"layers/{layer}-bf16")["mismatch"]["wrong_bits"] == [0]


def test_one_sequence_of_a_layer_that_is_slightly_off_is_caught():
    with Tamper(["native_layer_norm"], lambda output, _: output[1].mul_(1.025)):
        assert run("layers/layer_norm-bf16")["mismatch"]["extent"][0] == [1, 1]


@pytest.mark.parametrize(
    ("key", "operator"),
    [
        ("gemm/exact_batched-fp32", "bmm"),
        ("gemm/random_plain-fp32", "mm"),
        ("attention/flash-causal-fp32", FUSED),
    ],
)
def test_asked_to_repeat_a_case_counts_a_rare_fault(key, operator, monkeypatch):
    monkeypatch.setattr("gpuwatchd.worker.checks.verifier._MOST_CALLS", 450)

    def flip(output, call):
        if call % 200 == 199:
            bits(output)[(0,) * output.dim()] ^= 1

    with Tamper([operator], flip):
        assert run(key)["outcome"] == "pass"
    with Tamper([operator], flip):
        result = run_case(replace(CASES[key], options={REPEAT_SECONDS: 3600}), Device(), 1)
    assert (result["outcome"], result["wrong_calls"]) == ("wrong_result", 2)
    assert 450 <= result["calls"] < 599


@pytest.mark.parametrize(
    ("where", "pattern", "period", "count"),
    [
        ((5, 9), "single", None, 1),
        ((5, slice(8, 40)), "row", None, 32),
        ((slice(None), 3), "column", None, 64),
        ((slice(16, 32), slice(48, 64)), "block", None, 256),
        ((7, [n for n in range(96) if n % 16 < 4]), "periodic", 16, 24),
        (([1, 30, 63], [90, 2, 41]), "scattered", None, 3),
        (..., "everywhere", None, 64 * 96),
    ],
)
def test_the_pattern_of_wrong_elements_is_named(where, pattern, period, count):
    tile = torch.randn(16, 32).half()
    output = tile.repeat(4, 3)
    bits(output)[where] ^= 0b10100
    spread = difference(output, tile).spread()
    assert (spread["pattern"], spread["period"], spread["wrong_elements"]) == (pattern, period, count)
    assert (spread["wrong_bits"], spread["elements"]) == ([2, 4], 64 * 96)


def test_one_value_that_rounds_the_other_way_in_many_tiles_is_no_stuck_bit():
    tile = torch.randn(8, 8).bfloat16()
    output = tile.repeat(16, 16)
    bits(output)[3:64:8, 2::8] ^= 1
    assert not difference(output, tile).is_one_bit
