"""What healthy GPUs are known to do, and a CPU never does, raises no alarm."""

from types import SimpleNamespace

import pytest
import torch

from gpuwatchd.worker.cases import cases_of
from gpuwatchd.worker.checks import bits
from gpuwatchd.worker.device import Device
from gpuwatchd.worker.errors import UnsupportedError
from gpuwatchd.worker.probes import memory
from gpuwatchd.worker.probes.attention_backends import only_backend
from gpuwatchd.worker.session import run_case
from tests.unit.worker.test_detection import PRODUCTS, Tamper


def on_the_host(vendor, major):
    """Judged as that GPU is, but computing on the CPU."""
    device = Device(vendor, SimpleNamespace(major=major, minor=0))
    device.handle, device.is_gpu = torch.device("cpu"), False
    return device


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_a_residue_is_removed_from_a_radeons_product(dtype):
    product = torch.tensor([-2e-7, -0.0, 1 - 2**-8, 7, 2.5, 0.125, float("inf")], dtype=dtype)
    expected = torch.tensor([0, 0, 1, 7, 2.5, 0.125, float("inf")], dtype=dtype)
    assert torch.equal(bits(on_the_host("amd", 11).without_residue(product)), bits(expected))
    assert on_the_host("amd", 11).without_residue(torch.full((1,), float("nan"), dtype=dtype)).isnan()


@pytest.mark.parametrize(
    ("major", "off_by", "outcome"), [(11, 0, "pass"), (11, 1, "wrong_result"), (9, 0, "wrong_result")]
)
@pytest.mark.parametrize("name", ["exact_plain-fp16", "exact_bias-fp16", "exact_batched-bf16"])
def test_a_radeons_residue_is_no_wrong_result(name, major, off_by, outcome):
    def leave_residue(output, call):
        # Only negative terms leave one. This is as large as truncating to the output's dtype makes it.
        if (output < 0).any():
            output[output.abs() == 1] *= 1 - torch.finfo(output.dtype).eps / 2
        output.view(-1)[7] += off_by * (call == 5)

    case = next(case for case in cases_of("gemm", small=True) if case.name == name)
    with Tamper(PRODUCTS, leave_residue):
        assert run_case(case, on_the_host("amd", major), 1)["outcome"] == outcome


@pytest.mark.parametrize(
    ("vendor", "major", "dtype"),
    [("amd", 11, torch.float32), ("amd", 9, torch.float16), ("nvidia", 12, torch.float16)],
)
def test_every_other_product_must_be_exact(vendor, major, dtype):
    product = torch.tensor([-2e-7], dtype=dtype)
    assert on_the_host(vendor, major).without_residue(product).item() < 0


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("No available kernel. Aborting execution.", UnsupportedError),
        ("cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.", UnsupportedError),
        ("cuDNN Frontend error: s_kv not a multiple of 64 is not supported below 8.9.6", UnsupportedError),
        ("cuDNN Frontend error: cudnnFinalize Failed cudnn_status: CUDNN_STATUS_BAD_PARAM", UnsupportedError),
        ("cuDNN Frontend error: nvrtc: error: failed to open libnvrtc-builtins.so", UnsupportedError),
        ("cuDNN Frontend error: cudnnBackendExecute failed: CUDNN_STATUS_EXECUTION_FAILED", RuntimeError),
        ("Expected mha_graph->execute(handle, variant_pack, workspace).is_good() to be true", RuntimeError),
        ("CUDA error: operation not supported", RuntimeError),
    ],
)
def test_a_backends_refusal_is_a_skip_and_its_failure_is_not(message, raised):
    with pytest.raises(raised), only_backend("cudnn"):
        raise RuntimeError(message)


MIG_IS_FULL = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830'


def test_a_full_mig_instance_is_out_of_memory(lab):
    assert lab.json("explain", stdin=f"RuntimeError: {MIG_IS_FULL}\n")["root"]["cause"] == "out_of_memory"


def test_a_full_mig_instance_ends_the_memory_probes_allocations(monkeypatch):
    blocks = iter(range(18))

    def empty(*_, **__):
        if (block := next(blocks, None)) is None:
            raise RuntimeError(MIG_IS_FULL)
        return block

    monkeypatch.setattr(torch, "empty", empty)
    assert len(memory._allocate(20, 1, Device())) == 14
