import pytest

LABEL = "Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
HSA = "Callback: Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_EXCEPTION code: 0x1016"
IDS = "amdgpu.ids: No such file or directory"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
PEER_GONE = "ncclRemoteError: a remote process exited"
SEGFAULT = "Fatal Python error: Segmentation fault"


def roles(diagnosis):
    return [(found.cause, found.role) for found in diagnosis.findings]


def test_an_hsa_exception_is_the_root_and_amdgpu_ids_a_bystander(explain):
    diagnosis = explain(f"{IDS}\n{IDS}\n{HSA}\nAborted (core dumped)\n")
    assert roles(diagnosis) == [
        ("hsa_exception", "root"),
        ("crashed", "echo"),
        ("amdgpu_ids_missing", "bystander"),
    ]
    assert (diagnosis.root.blame, diagnosis.root.severity) == ("undetermined", "notice")
    assert "no assertion text" in diagnosis.root.advice
    assert diagnosis.findings[-1].count == 2


def test_an_undefined_symbol_is_named(explain):
    root = explain(
        "ImportError: /v/torch/lib/libtorch_cpu.so: undefined symbol: roctracer_start, version R"
    ).root
    assert root.cause == "library_mismatch"
    assert root.summary.endswith(": roctracer_start")


def test_the_rocm_spelling_of_the_label_assertion(explain):
    assert (
        explain("Device-side assertion `t >= 0 && t < n_classes' failed.").root.cause == "label_out_of_range"
    )


def test_only_an_index_error_under_set_rng_state_all_is_ours(explain):
    error = "IndexError: tuple index out of range\n"
    frame = '  File "random.py", line 85, in set_rng_state_all\n'
    assert explain(frame + error).root.cause == "device_count_mismatch"
    assert explain(error).findings == ()
    assert explain(frame + "step done\n" * 500 + error).findings == ()


def test_a_blas_error_printed_first_is_only_an_echo_of_the_labels(explain):
    diagnosis = explain(f"{CUBLAS}\n{LABEL}\n")
    assert (diagnosis.root.cause, diagnosis.root.places) == ("label_out_of_range", ("job.log:2",))
    assert "ignore_index" in diagnosis.root.advice
    assert (diagnosis.findings[1].cause, diagnosis.findings[1].echo_of) == (
        "blas_init_failed",
        "label_out_of_range",
    )


@pytest.mark.parametrize(
    ("line", "devices"),
    [
        ("Expected all tensors to be on the same device, but got cuda:1 and cuda:0", "cuda:1, cuda:0"),
        ("Input tensors need to be on the same GPU: device(type='cuda', index=2), cpu", "cuda:2, cpu"),
    ],
)
def test_mismatched_devices_are_named(explain, line, devices):
    assert explain(line).root.summary.endswith(f": {devices}")


def test_several_files_are_one_job(classifier):
    diagnosis = classifier.explain([("rank0", [TIMEOUT.encode()]), ("rank1", [b"ok\n", OOM.encode()])])
    assert roles(diagnosis) == [("out_of_memory", "root"), ("collective_error", "echo")]
    assert diagnosis.root.places == ("rank1:2",)


@pytest.mark.parametrize(
    ("lines", "cause"), [((SEGFAULT, TIMEOUT), "crashed"), ((TIMEOUT, SEGFAULT), "collective_error")]
)
def test_of_two_that_could_echo_each_other_the_earlier_is_the_root(explain, lines, cause):
    assert explain("\n".join(lines)).root.cause == cause


def test_ranks_that_lost_a_peer_to_its_own_bug_are_no_gpu_problem(explain):
    diagnosis = explain(f"[rank1]: KeyError: 'labels'\n[rank0]: {PEER_GONE}\n")
    assert diagnosis.root is None
    assert roles(diagnosis) == [("collective_error", "echo"), ("unclassified", "bystander")]
    assert explain(PEER_GONE).root.cause == "collective_error"


def test_a_warning_that_the_job_survived_yields_to_its_error(explain):
    diagnosis = explain(f"W Could not load dynamic library 'libcudnn.so.8'\n{OOM}")
    assert roles(diagnosis) == [("out_of_memory", "root"), ("library_missing", "bystander")]


@pytest.mark.parametrize(
    "line",
    [
        "NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file: No such file or directory",
        "W Could not load dynamic library 'libnvinfer.so.7'; libnvinfer.so.7: cannot open shared object file",
        "E Unable to register cuDNN factory: Attempting to register factory for plugin cuDNN",
        "UserWarning: Plan failed with a cudnnException: cudnn_status: CUDNN_STATUS_NOT_SUPPORTED",
        "UserWarning: Failed to load image Python extension: torchvision/image.so: undefined symbol: _ZN3c10",
        "UserWarning: 1Torch was not compiled with flash attention.",
        "WARNING `flash-attention` package not found, consider installing: No module named 'flash_attn'.",
        "MIOpen(HIP): Warning [SQLiteBase] Missing system database file: gfx1030_40.kdb",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "    except torch.cuda.OutOfMemoryError:",
        '"OOMKilled": false,',
        "ImportError: libGL.so.1: cannot open shared object file: No such file or directory",
        "ImportError: /srv/pytorch-env/lib/scipy/_fblas.so: undefined symbol: sgemm_",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x8 and 16x2)",
        "slurmstepd: error: *** JOB 91 ON gpu7 CANCELLED AT 2026-03-02T10:00:00 DUE TO TIME LIMIT ***",
        "amdgpu 0000:43:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block",
        "amdgpu 0000:43:00.0: amdgpu: RAS: optional ras ta ucode is not available",
        "r8169 0000:05:00.0 eth0: RTL8125B, XID 641, IRQ 79",
        "EDAC MC1: 1 UE memory read error on CPU_SrcID#0_DIMM#1",
        "        DRAM Uncorrectable                : 0",
        "        HW Thermal Slowdown               : Not Active",
        "# HELP gpu_lost 1 if the GPU is lost",
        "$ dmesg | grep 'fallen off the bus'",
    ],
)
def test_harmless_and_foreign_lines_have_no_root(explain, line):
    assert explain(line).root is None


def test_amdgpu_ids_alone_is_a_job_s_root_but_never_a_probe_s(classifier):
    assert classifier.classify(IDS, source="job").root.cause == "amdgpu_ids_missing"
    from_probe = classifier.classify(IDS, source="probe")
    assert (from_probe.root, roles(from_probe)) == (None, [("amdgpu_ids_missing", "bystander")])


@pytest.mark.parametrize("text", [LABEL, HSA])
def test_a_probe_is_never_told_to_check_its_labels(classifier, text):
    root = classifier.classify(text, source="probe").root
    assert (root.blame, root.severity) == ("undetermined", "warning")
    assert "gpuwatchd isolate" in root.advice


def test_a_missing_torch_is_ours_only_in_a_probe(classifier):
    text = "ModuleNotFoundError: No module named 'torch'"
    assert classifier.classify(text, source="probe").root.rule == "torch-missing"
    assert classifier.classify(text, source="job").root is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Unexpected error from cudaGetDeviceCount(). Error 100: x", "no_visible_device"),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: x", "fabric_manager"),
        ("Unexpected error from cudaGetDeviceCount(). Error 803: x", "driver_library_mismatch"),
        ("Unexpected error from cudaGetDeviceCount(). Error 804: x", "driver_library_mismatch"),
        ("Unexpected error from cudaGetDeviceCount(). Error 999: x", "driver_init_failed"),
        (
            "Unable to open /dev/kfd read-write: Permission denied\nNo HIP GPUs are available",
            "device_permission",
        ),
        ('error gathering device information while adding custom device "/dev/kfd"', "no_visible_device"),
    ],
)
def test_a_probe_that_finds_no_gpu(classifier, text, cause):
    assert classifier.classify(text, source="probe").root.cause == cause


def test_an_unknown_runtime_error_is_not_passed_off_as_nothing(explain):
    root = explain("RuntimeError: HIP error: peer mapping resources exhausted").root
    assert (root.cause, root.blame) == ("unclassified", "undetermined")
    assert roles(explain("RuntimeError: HIP error: invalid device function")) == [
        ("unsupported_arch", "root")
    ]
