"""What sound GPUs' kernels do raises no alarm, is found out, and hides no fault."""

import random
from types import SimpleNamespace

import pytest
import torch

from gpuwatchd.worker.device import Device
from gpuwatchd.worker.errors import UnsupportedError
from gpuwatchd.worker.formats import FORMATS
from gpuwatchd.worker.probes.gemm_formats import operand_dtype, products_in
from gpuwatchd.worker.session import run_case
from tests.integration.probing.test_real_devices import on_the_host
from tests.support.doubles import silicon
from tests.support.doubles.interpreter import sound_kernels
from tests.unit.worker.test_detection import CASES, Replace, Tamper, one_thread, run  # noqa: F401

KEYS = [key for key in CASES if key.startswith(("gemm", "attention/default", "attention/math"))]


@pytest.fixture
def in_mode():
    libraries = []
    yield lambda *modes: libraries.append(sound_kernels.install(modes))
    for library in libraries:
        library._destroy()


def shown(result):
    return result["outcome"], result["deterministic"], result["uniform"]


@pytest.mark.parametrize(
    "modes",
    [
        ("atomics",),
        ("split_k",),
        ("flush_denormals", "truncation"),
        ("rare_atomics",),
        ("reduced_precision", "atomics", "split_k"),
    ],
    ids=str,
)
def test_no_case_raises_an_alarm(in_mode, modes):
    in_mode(*modes)
    results = {key: run(key) for key in KEYS}
    assert {key: each for key, each in results.items() if each["outcome"] not in ("pass", "skipped")} == {}
    assert max(each.get("error_ratio", 0) for each in results.values()) < 0.6


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_with_atomics_only_what_no_order_can_change_counts_as_verified(in_mode, dtype, seed):
    in_mode("atomics")
    exact, dense = run(f"gemm/exact_plain-{dtype}", seed), run(f"gemm/random_plain-{dtype}", seed)
    assert exact["flops_verified"] == exact["flops_executed"]
    assert dense["outcome"] == "pass"
    # In half precision, few sums lie where the order shows.
    if dtype == "fp32" or not dense["deterministic"]:
        assert dense["flops_verified"] == 8 * 2 * 128 * 128 * 64 < dense["flops_executed"]
        assert "only checked within a bound" in dense["message"]


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_an_order_that_changes_only_in_the_first_call_is_no_fault(dtype):
    def backwards_when_cold(multiply, left, right):
        calls.append(left)
        left, right = (left.flip(1), right.flip(0)) if len(calls) == 1 else (left, right)
        return multiply(left.float(), right.float()).to(getattr(torch, FORMATS[dtype].output))

    device, results = Device(), []
    device.precision("fp32")
    for seed in range(10):
        calls = []
        with Replace("matmul", backwards_when_cold):
            results.append(run_case(CASES[f"gemm/random_plain-{dtype}"], device, seed))
    assert {each["outcome"] for each in results} == {"pass"}
    assert not all(each["deterministic"] for each in results)


def test_with_atomics_the_evidence_is_of_the_wrong_element_alone(in_mode):
    def spoil(output, call):
        output[100, 77] *= 1 + 0.0001 * (call == 2)

    in_mode("atomics")
    device = Device()
    device.precision("fp32")
    with Tamper(["mm"], spoil):
        mismatch = run_case(CASES["gemm/random_plain-fp32"], device, 1)["mismatch"]
    assert (mismatch["index"], mismatch["wrong_elements"]) == ([100, 77], 1)


def test_an_order_that_differs_by_tile_still_lets_every_repeat_be_verified(in_mode):
    in_mode("split_k")
    for key in ("gemm/throughput-fp32", "attention/default-throughput-fp32"):
        result = run(key)
        assert shown(result) == ("pass", True, False)
        assert result["flops_verified"] == result["flops_executed"]


@pytest.mark.parametrize("mode", ["atomics", "split_k", "reduced_precision"])
def test_a_stuck_bit_is_caught_whatever_the_order(in_mode, mode):
    in_mode(mode)
    with silicon.StuckOutputBit("cpu", (48, 16), 0, 1):
        assert run("gemm/throughput-bf16")["outcome"] == "wrong_result"


def test_a_flip_and_a_wrong_head_are_caught_where_the_order_differs_by_tile(in_mode):
    in_mode("split_k")
    with silicon.TransientFlip("cpu", 2e7, random.Random(1)):
        assert run("gemm/throughput-fp32")["wrong_calls"] == 1
    with silicon.WrongHead(0, 1, 1.005):
        assert run("attention/default-throughput-bf16")["mismatch"]["method"] == "equal_terms"


def test_tf32_that_the_canary_does_not_meet_is_found_in_the_case(in_mode):
    def only_in_large_products(multiply, left, right):
        return multiply(*(sound_kernels._as_tf32(each) if len(left) > 32 else each for each in (left, right)))

    with Replace("matmul", only_in_large_products):
        results = [run("gemm/exact_plain-fp32", seed) for seed in range(45, 70)]
    assert {(each["outcome"], each["precision"]) for each in results} == {("pass", "tf32")}
    result = results[0]
    assert result["flops_executed"] - result["flops_verified"] == 2 * 128 * 128 * 64


def test_a_lowest_bit_that_is_wrong_everywhere_does_not_pass_for_tf32():
    def flip_in_one_term_products(multiply, left, right):
        output = multiply(left, right)
        return output if left.all() and right.all() else (output.view(torch.int32) ^ 1).view(output.dtype)

    with Replace("matmul", flip_in_one_term_products):
        assert run("gemm/exact_plain-fp32")["mismatch"]["wrong_bits"] == [0]


def test_tf32_is_switched_on_for_its_cases_alone(in_mode):
    in_mode()
    device = on_the_host("nvidia", 9)
    results = [run_case(CASES[f"gemm/exact_plain-{dtype}"], device, 1) for dtype in ("tf32", "fp32")]
    assert [(each["outcome"], each["precision"]) for each in results] == [("pass", "tf32"), ("pass", "fp32")]
    with silicon.StuckOperandBit("cpu", (0, 0), 0, 13, 0):
        assert run_case(CASES["gemm/exact_plain-tf32"], device, 1)["outcome"] == "wrong_result"


def test_tf32_that_is_allowed_and_not_used_is_skipped():
    result = run_case(CASES["gemm/exact_plain-tf32"], on_the_host("nvidia", 9), 1)
    assert (result["outcome"], "does not use TF32" in result["message"]) == ("skipped", True)


@pytest.mark.parametrize(
    ("arch", "formats"),
    [
        ("sm_70", ()),
        ("sm_75", ("int8",)),
        ("sm_86", ("tf32", "int8")),
        ("sm_120", ("tf32", "int8", "fp8")),
        ("gfx908", ()),
        ("gfx90a", ("int8",)),
        ("gfx950", ("tf32", "int8", "fp8")),
        ("gfx1030", ()),
        ("gfx1201", ("int8", "fp8")),
    ],
)
def test_a_format_is_only_tried_on_an_architecture_that_has_it(in_mode, arch, formats):
    in_mode()
    device = on_the_host("nvidia" if arch.startswith("sm") else "amd", 9)
    device._properties = SimpleNamespace(major=arch[3:-1], minor=arch[-1], gcnArchName=arch)

    def offered(name):
        try:
            with products_in(name, device):
                return True
        except UnsupportedError:
            return False

    assert tuple(filter(offered, ("tf32", "int8", "fp8"))) == formats


def test_mi300_gets_its_own_fp8():
    assert operand_dtype("fp8", SimpleNamespace(arch="gfx942")) == torch.float8_e4m3fnuz


@pytest.mark.parametrize(
    ("rows", "text", "outcome"),
    [
        (32, "_int_mm_out_cuda not compiled for CUDA 11060", "skipped"),
        (128, "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul", "skipped"),
        (128, "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasLtMatmul", "error"),
    ],
)
def test_a_refused_8_bit_product_is_a_skip_and_a_failed_one_is_not(rows, text, outcome):
    def refuse(multiply, left, right):
        if len(left) == rows:
            raise RuntimeError(text)
        return multiply(left, right)

    with Replace("_int_mm", refuse):
        assert run("gemm/exact_plain-int8")["outcome"] == outcome
