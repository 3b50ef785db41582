"""Every kind of reproducer, run with a fault in its operator and without."""

import ast
import dataclasses
import runpy
import subprocess
import sys
from functools import partial

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpuwatchd.isolate.conclusion import conclude
from gpuwatchd.isolate.context import Setup
from gpuwatchd.isolate.reproducer import reproducer_text, script_for
from gpuwatchd.model.gpu import CPU
from gpuwatchd.model.results import Mismatch
from gpuwatchd.worker.cases import FULL_PROBES, QUICK_PROBES, cases_of, site_case
from gpuwatchd.worker.checks import bits
from gpuwatchd.worker.device import Device
from gpuwatchd.worker.session import run_case
from tests.support.doubles import silicon
from tests.support.doubles.interpreter import sound_kernels
from tests.support.scripted_trials import LAB, OLD, A, case_named, context, gather, result, when
from tests.unit.worker.test_detection import Replace, Tamper

pytestmark = pytest.mark.slow

FUSED = "_scaled_dot_product_flash_attention_for_cpu"
VERSIONS = {"python": "3.12.3", "torch": torch.__version__}


class Corrupting(TorchDispatchMode):
    def __init__(self, operator):
        super().__init__()
        self._operator = operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        first = output[0] if isinstance(output, tuple) else output
        if operator.overloadpacket.__name__ == self._operator and first.dtype != torch.float64:
            first.mul_(1.5) if first.is_floating_point() else first.add_(1)
        return output


@pytest.fixture(autouse=True)
def restore_backends():
    yield
    for switch in ("math", "flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{switch}_sdp")(True)


def written(folder, case, ending="wrong"):
    setup = Setup(CPU, LAB, case)
    path = folder / "repro.py"
    path.write_text(script_for(setup, result(setup, ending, versions=VERSIONS)))
    return str(path)


def test_those_of_the_quick_probes_pass_on_a_good_stack(tmp_path, capsys):
    cases = [case for probe in QUICK_PROBES for case in cases_of(probe, small=True)]
    cases = [case for case in cases if case.backend in (None, "default", "math") and case.shape]
    # A CPU has no TF32.
    cases = [case for case in cases if case.dtype != "tf32"]
    for case in cases:
        smallest = {
            name: 1 if name in ("batch", "tokens", "m") else size for name, size in case.shape.items()
        }
        for shape in (case.shape, smallest):
            runpy.run_path(written(tmp_path, dataclasses.replace(case, shape=shape)))
    assert capsys.readouterr().out == "passed\n" * 2 * len(cases)


@pytest.mark.parametrize(
    ("key", "operator"),
    [
        ("gemm/exact_transposed-bf16", "mm"),
        ("gemm/random_bias-fp16", "addmm"),
        ("gemm/random_batched-fp32", "bmm"),
        ("gemm/throughput-fp32", "mm"),
        ("attention/default-empty_rows-bf16", FUSED),
        ("attention/flash-non_contiguous-fp32", f"{FUSED}_backward"),
        ("attention/math-causal-fp16", "bmm"),
        ("cross_entropy/vocab50257-bf16", "nll_loss_forward"),
        ("cross_entropy/vocab16-fp32", "nll_loss_backward"),
        ("gemm/exact_plain-int8", "_int_mm"),
        ("gemm/sustained-fp8", "_scaled_mm"),
        ("attention/default-masked_decode-fp16", FUSED),
        ("attention/default-throughput-bf16", FUSED),
        ("layers/layer_norm-bf16", "native_layer_norm_backward"),
        ("layers/embedding-fp16", "embedding_dense_backward"),
        ("layers/convolution-fp32", "convolution"),
        ("memory/patterns-int64", "bitwise_not_"),
        ("transfer/to_host_pageable-int64", "copy_"),
        ("encoder/default-long_padded-fp32", FUSED),
        ("encoder/eager-many_short-bf16", "bmm"),
        ("decoder/default-gpt2-fp16", FUSED),
        ("decoder/eager-llama-fp32", "bmm"),
        ("train_step/default-masked_lm-fp32", f"{FUSED}_backward"),
        ("train_step/default-masked_lm-fp16", "nll_loss_forward"),
        ("train_step/default-masked_lm-bf16", "addcdiv_"),
        ("train_step/default-checkpoint-fp32", "copy_"),
        ("train_step/default-trainer-fp32", "nll_loss_forward"),
    ],
)
def test_it_fails_on_wrong_numbers_and_only_then(tmp_path, capsys, key, operator):
    if key.startswith(("encoder", "decoder", "train_step")):
        pytest.importorskip("accelerate" if "trainer" in key else "transformers")
    path = written(tmp_path, case_named(key, small=True))
    runpy.run_path(path)
    assert capsys.readouterr().out.endswith("passed\n")
    with Corrupting(operator), pytest.raises(SystemExit, match="wrong numbers"):
        runpy.run_path(path)


def flip_now_and_then(operator):
    def flip(output, call):
        if call % 40 == 1:
            bits(output)[(0,) * output.dim()] ^= 1

    return Tamper([operator], flip)


def stuck_in_queries():
    def attend(real, query, *others, **options):
        query = query.clone()
        silicon.stick(query[0, -1], 0, 0)
        return real(query, *others, **options)

    return Replace("scaled_dot_product_attention", attend)


def stuck_in_dense_sums():
    def multiply(real, left, right):
        output = real(left, right)
        if left.count_nonzero() + right.count_nonzero() > 1.5 * left.numel():
            silicon.stick(output[32:48, 48:64], 0, 1)
        return output

    return Replace("matmul", multiply)


@pytest.mark.parametrize(
    ("key", "fault", "method"),
    [
        ("gemm/exact_odd-bf16", partial(silicon.ExponentRange, "cpu", (16, 32), 1, 0, 90, 120), "one_term"),
        ("gemm/exact_bias-fp16", partial(silicon.ExponentRange, "cpu", (16, 32), 0, 0, 12, 15), "one_term"),
        ("gemm/exact_batched-fp32", partial(silicon.StuckOutputBit, "cpu", (16, 0), 0, 0), "one_term"),
        ("gemm/exact_plain-fp8", partial(silicon.StuckOperandBit, "cpu", (0, 0), 0, 0, 0), "one_term"),
        ("gemm/exact_plain-fp64", partial(silicon.StuckOutputBit, "cpu", (0, 0), 0, 0), "one_term"),
        ("gemm/exact_plain-bf16", partial(silicon.LostPartialProduct, "cpu", (0, 0), 3, 3), "rounded_term"),
        ("attention/default-throughput-fp16", stuck_in_queries, "sharp_scores"),
        ("gemm/exact_transposed-fp32", partial(flip_now_and_then, "mm"), "integer_sums"),
        ("gemm/random_bias-bf16", partial(flip_now_and_then, "addmm"), "repeats"),
        ("gemm/throughput-fp32", stuck_in_dense_sums, "tiles"),
        ("attention/flash-padded-fp32", partial(flip_now_and_then, FUSED), "repeats"),
        ("attention/default-padded-bf16", partial(silicon.WrongHead, 1, 1, 1.003), "equal_terms"),
        ("attention/default-throughput-fp32", partial(silicon.WrongHead, 0, 1, 1.00002), "tiles"),
        ("layers/softmax-fp16", partial(flip_now_and_then, "_softmax"), "repeats"),
    ],
)
def test_it_makes_the_check_that_found_a_fault_too_small_for_a_bound(tmp_path, capsys, key, fault, method):
    setup, device = Setup(CPU, LAB, case_named(key, small=True)), Device()
    device.precision("fp32")
    with fault():
        found = run_case(setup.case, device, 7)
    assert found["mismatch"]["method"] == method
    details = {name: found[name] for name in ("shape", "calls", "wrong_calls", "precision")}
    failure = result(setup, "wrong", mismatch=msgspec.convert(found["mismatch"], Mismatch), **details)
    (path := tmp_path / "repro.py").write_text(script_for(setup, failure))
    runpy.run_path(str(path))
    assert capsys.readouterr().out == "passed\n"
    with fault(), pytest.raises(SystemExit, match=r"wrong numbers: .*; \d+ of \d+ calls were wrong"):
        runpy.run_path(str(path))


def test_where_the_order_changes_it_looks_only_for_an_error_beyond_rounding(tmp_path, capsys):
    setup = Setup(A, LAB, case_named("gemm/random_plain-fp32", small=True))
    mismatch = Mismatch(tensor="output", index=(), expected="", actual="", method="repeats", tolerance=3e-6)
    script = script_for(setup, result(setup, "wrong", mismatch=mismatch)).replace('"cuda"', '"cpu"')
    (path := tmp_path / "repro.py").write_text(script)
    library = sound_kernels.install(["atomics"])
    try:
        runpy.run_path(str(path))
        with (
            Tamper(["mm"], lambda output, _: output[100].mul_(1.0001)),
            pytest.raises(SystemExit, match="off by"),
        ):
            runpy.run_path(str(path))
    finally:
        library._destroy()
    assert capsys.readouterr().out == "passed\n"


def test_that_of_a_sites_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=99, n_embd=32, n_head=2, n_layer=1, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2Model(config).save_pretrained(tmp_path / "it's a model")
    path = written(tmp_path, site_case("own", model=str(tmp_path / "it's a model"), batch=7, tokens=9))
    runpy.run_path(path)
    with Corrupting(FUSED), pytest.raises(SystemExit, match="wrong numbers"):
        runpy.run_path(path)


def test_that_of_a_sites_script(tmp_path):
    script = tmp_path / "own.py"
    script.write_text("import sys\nsys.exit(int(sys.argv[1]))")
    runpy.run_path(written(tmp_path, site_case("own", script=str(script), args=["0"])))
    with pytest.raises(SystemExit, match="failed"):
        runpy.run_path(written(tmp_path, site_case("own", script=str(script), args=["4"])))


def test_that_of_the_all_reduce(tmp_path):
    path = written(tmp_path, case_named("multi_gpu/all_reduce-fp32", small=True))
    done = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "passed")


def test_all_are_short_python_3_8_that_needs_no_gpuwatchd():
    allowed = {"itertools", "os", "subprocess", "sys", "tempfile", "torch", "transformers"}
    for case in (case for probe in FULL_PROBES for case in cases_of(probe, small=False)):
        setup = Setup(A, LAB, case)
        for ending in ("abort", "no_start"):
            script = script_for(setup, result(setup, ending))
            tree = ast.parse(script, feature_version=(3, 8))
            imported = {node.names[0].name for node in ast.walk(tree) if isinstance(node, ast.Import)}
            assert imported <= allowed
            assert len(script.splitlines()) <= 90, case.key


def test_text_from_a_log_stays_a_comment_and_secrets_stay_out():
    evidence = gather(context(environments=(OLD,)), when(lambda setup: True))
    clean = reproducer_text(evidence, conclude(evidence))
    text = '"""\nprint("ran")\r\x0cprint("ran")\x00\x1b[2J\u2028 coding: utf-7 \\'
    evidence.observations = [
        dataclasses.replace(each, result=result(each.step.setup, "abort", message=text, output=(text,)))
        for each in evidence.observations
        if each.result.failed
    ]
    noisy = reproducer_text(evidence, conclude(evidence))
    assert ast.dump(ast.parse(noisy.encode())) == ast.dump(ast.parse(clean))
    assert noisy.replace("\n", "").isprintable()
    assert "Run: HSA_OVERRIDE_GFX_VERSION=11.0.0 ROCR_VISIBLE_DEVICES=1 python" in noisy
    assert "hf_private" not in noisy
