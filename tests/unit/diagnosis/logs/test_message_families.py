"""One line for each family of message that a rule covers beyond its own sample."""

import pytest

FAMILIES = {
    "attention_backend_unavailable": [
        "`fa2F@2.7.0` is not supported because:",
        "RuntimeError: SageAttention requires sm_80 or later",
    ],
    "collective_error": ["n1:7:7 [0] proxy.cc:90 NCCL WARN Proxy Call to rank 5 failed (Setup)"],
    "blas_execution_failed": ["F math.cu:9] Check failed: status == CUBLAS_STATUS_SUCCESS (11 vs. 0)"],
    "blas_init_failed": ["solver: unable to initialise rocBLAS"],
    "device_busy": ["worker 2: could not lock the GPU"],
    "interconnect_error": [
        "NVRM: Xid (PCI:<hidden>): 74, NVLink: fatal error detected on link 2",
        "NVRM: knvlinkUpdatePostRxDetect: reading postRxDetLinkMask failed",
    ],
    "driver_too_old": [
        "cudaDriverGetVersion() returned status 35",
        "engine: CUDA initialization failure with error: 35",
    ],
    "fork_after_init": ["CUDA error 3 at backend.cu:12: initialization error"],
    "illegal_memory_access": ["kernel step gave ErrorMisalignedAddress", "ExternalError: CUDA error(700)"],
    "crashed": [
        "worker stopped, exit code: -7",
        "*** SIGBUS received at time=1 ***",
        "python3[5512]: segfault at 10 ip 00007f01 sp 00007ffc error 4",
    ],
    "device_count_mismatch": [
        "ValueError: Not enough GPUs for a tensor-parallel size of 4",
        "RuntimeError: device 3 is not visible (HIP_VISIBLE_DEVICES=0,1)",
    ],
    "device_mismatch": [
        "RuntimeError: rotary: cos and sin must be on the same device",
        "RuntimeError: spmm: expected 'rhs' to be a CPU tensor, but got a CUDA tensor",
    ],
    "device_permission": ["User is missing the following required groups: render"],
    "dnn_error": ["E cuda_dnn.cc:52] There was an error before creating cudnn handle (500)"],
    "driver_not_loaded": [
        "systemd-modules-load[400]: Failed to find module 'nvidia_uvm'",
        "The amdgpu kernel driver was not loaded",
    ],
    "dtype_mismatch": [
        "TypeError: operand b has type bfloat16 that does not match type float32",
        "RuntimeError: Expected bias to have dtype float, but got c10::Half",
        "RuntimeError: rms_norm: unsupported dtype Double",
    ],
    "firmware_error": [
        "NVRM: kfspWaitForResponse: FSP command timed out",
        "amdgpu 0000:43:00.0: amdgpu: PSP load sys drv failed!",
    ],
    "gpu_hang": ["Workqueue: events kfd_process_hw_exception [amdgpu]"],
    "host_out_of_memory": [
        "[1]    9120 killed     python fit.py",
        "/x/libbitsandbytes_cpu.so: undefined symbol: cquantize\nKilled",
        "Error: model requires more system memory (41 GiB) than is available (12 GiB)",
    ],
    "kernel_compile_failed": ["python: /src/mlir/IR/Types.h:40: mlir::Type get(): Assertion `impl' failed."],
    "library_mismatch": ["Invalid handle. Cannot load symbol cudnnCreate"],
    "library_missing": [
        "exporter: could not load NVML library",
        "E cuda_driver.cc:30] failed call to cuInit: UNKNOWN ERROR (303)",
        r'LoadLibrary failed with error 126 when trying to load "D:\app\onnxruntime_providers_cuda.dll"',
    ],
    "no_visible_device": [
        "CPU Node [1] has no GPU connected",
        "Unexpected error from hipGetDeviceCount(). Error 101: hipErrorInvalidDevice",
        "RuntimeError: this model needs CUDA, but CUDA is not available",
        "0/9 nodes are available: 9 Insufficient amd.com/gpu.",
    ],
    "out_of_memory": [
        "CUDA error 2 at backend.cu:310: out of memory",
        'level=DEBUG msg="insufficient VRAM to load the projector"',
    ],
}

NO_ROOT = [
    "WARNING: CPU: 3 PID: 90\n dc_link_detect+0x20/0x50 [amdgpu]",
    "[Rank 3] NCCL watchdog thread started! TIMEOUT(ms): 600000",
    "OSError: [Errno 18] a hard link and its target must be on the same device",
    "NVRM: Assertion failed: (status == NV_OK) || (status == NV_ERR_GPU_IS_LOST) @ client.c:12",
    "WARNING! libcudart.so not found in the usual places. Searching in backup paths...",
    "n1:7:7 [0] NCCL WARN Failed to open libibverbs.so[.1]",
    "AssertionError: list index out of range",
    "IndexError: index 7 is out of bounds for axis 0 with size 7",
    "IndexError: index 7 is out of bounds for dimension 0 with size 7",
    "IndexError: Dimension out of range (expected to be in range of [-1, 0], but got 1)",
    "W Could not load dynamic library 'libcudnn.so.8'\nFileNotFoundError: no such file: 'train.csv'",
]


@pytest.mark.parametrize(
    ("cause", "line"), [(cause, line) for cause, lines in FAMILIES.items() for line in lines]
)
def test_a_family_has_its_cause(explain, cause, line):
    assert explain(line).root.cause == cause


@pytest.mark.parametrize("log", NO_ROOT)
def test_a_lookalike_has_no_root(explain, log):
    assert explain(log).root is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("IndexError: index out of range in self", "index_out_of_range"),
        ("IndexError: Target 12 is out of bounds.", "label_out_of_range"),
    ],
)
def test_a_rerun_on_the_cpu_gives_the_cause_that_the_gpu_s_assertion_did(explain, line, cause):
    assert explain(line).root.cause == cause
