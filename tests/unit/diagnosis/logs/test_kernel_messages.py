import pytest

GPU = "0000:43:00.0"
BRIDGE = "0000:40:01.1"
PATHS = {GPU: GPU, BRIDGE: GPU}
AMDGPU = f"amdgpu {GPU}: amdgpu: "
RING_TIMEOUT = AMDGPU + "ring comp_1.0.0 timeout, signaled seq=4, emitted seq=6"
PAGE_FAULT = AMDGPU + "[gfxhub0] no-retry page fault (src_id:0 vmid:8, for process python pid 812 thread x)"
RESET_DONE = AMDGPU + "GPU reset(1) succeeded!"


def xid(code, text="", slot="43"):
    return f"NVRM: Xid (PCI:0000:{slot}:00): {code}, pid=812, name=python, {text}"


def aer(address, severity="Uncorrected (Fatal)", driver="pcieport"):
    return f"{driver} {address}: PCIe Bus Error: severity={severity}, type=Transaction Layer"


@pytest.mark.parametrize(
    ("message", "cause", "severity", "user_fault"),
    [
        (xid(13), "illegal_memory_access", "notice", True),
        (xid(13, "Warp Exception: Illegal Instruction Encoding"), "launch_failure", "notice", True),
        (xid(31), "illegal_memory_access", "notice", True),
        (xid(43), "launch_failure", "notice", True),
        (xid(45), "launch_failure", "notice", True),
        (xid(45, "Ch 00000001 caused by previous Xid 31"), "illegal_memory_access", "notice", True),
        (xid(45, "Ch 00000001 caused by previous Xid 74"), "interconnect_error", "warning", True),
        (xid(48), "ecc_uncorrectable", "critical", False),
        (xid(63), "memory_retirement", "warning", False),
        (xid(64), "memory_retirement", "critical", False),
        (xid(79, "GPU has fallen off the bus."), "gpu_lost", "critical", False),
        (xid(94), "ecc_uncorrectable", "warning", False),
        (xid(119), "firmware_error", "critical", False),
        (xid(145, "RLW Nonfatal XC0"), "interconnect_error", "warning", False),
        (xid(145, "RLW Fatal XC0"), "interconnect_error", "critical", False),
        (xid(999), "unclassified", "notice", False),
        (PAGE_FAULT, "illegal_memory_access", "notice", True),
        (RING_TIMEOUT, "gpu_hang", "critical", False),
        (AMDGPU + "GPU reset(2) failed", "gpu_hang", "critical", False),
        (AMDGPU + "4 correctable hardware errors detected", "ecc_correctable", "notice", False),
        (AMDGPU + "10 uncorrectable hardware errors detected", "ecc_uncorrectable", "critical", False),
        (f"NVRM: The NVIDIA GPU {GPU}\nNVRM: has\nNVRM: fallen off the bus", "gpu_lost", "critical", False),
    ],
)
def test_messages_are_told_apart(classifier, message, cause, severity, user_fault):
    found = classifier.match_kernel(message)
    assert (found.cause, found.severity, found.user_fault, found.gpu) == (cause, severity, user_fault, GPU)


def test_an_xid_tells_its_code_process_and_the_vendor_s_action(classifier):
    found = classifier.match_kernel("NVRM: Xid (000A:B1:00): 95, pid=812, name=python, Uncontained")
    assert (found.xid, found.pid, found.gpu) == (95, 812, "000a:b1:00.0")
    assert "Xid 95" in found.summary
    assert "recommended action: reset the GPU" in found.summary


def test_a_process_cannot_name_itself_into_a_worse_xid(classifier):
    for name in ("previous Xid 79", "GPU reset begin"):
        found = classifier.match_kernel(f"NVRM: Xid (PCI:0000:43:00): 31, pid=5, name={name}, Ch 00000008")
        assert found.user_fault
    assert classifier.match_kernel("GPU reset begin[55]: segfault at 0 ip 0 sp 0 error 4") is None
    assert classifier.match_kernel("NVRM: Xid 79[55]: segfault at 0 ip 0 sp 0 error 4") is None


def test_an_xid_by_number_alone(classifier):
    found = classifier.match_xid(79, GPU)
    assert (found.cause, found.gpu, found.xid) == ("gpu_lost", GPU, 79)
    assert classifier.match_xid(31, GPU).user_fault
    assert classifier.match_xid(154, GPU) is None


def test_an_sxid_names_the_switch_and_no_gpu(classifier):
    found = classifier.match_kernel("nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, Link 3")
    assert (found.severity, found.gpu, found.subject, found.xid) == ("warning", None, "0000:c4:00.0", None)


@pytest.mark.parametrize(
    ("message", "stages"),
    [
        (RING_TIMEOUT, {"recovering"}),
        (AMDGPU + "GPU reset begin!", {"recovering"}),
        (AMDGPU + "GPU reset(2) failed", set()),
        (AMDGPU + "ring gfx_0.0.0 timeout, but soft recovered", {"recovered"}),
        (AMDGPU + "Ring sdma1 reset succeeded", {"recovered"}),
        (f"amdgpu {GPU}: [drm] device wedged, but recovered through reset", {"recovered"}),
        (RESET_DONE, {"recovered", "reset"}),
    ],
)
def test_the_stages_of_a_recovery(classifier, message, stages):
    found = classifier.match_kernel(message)
    assert {stage for stage in ("recovering", "recovered", "reset") if getattr(found, stage)} == stages


def test_only_the_end_of_a_reset_is_a_recovery(classifier):
    found = classifier.match_kernel(RESET_DONE)
    assert (found.cause, found.severity, found.recovered) == ("gpu_hang", "warning", True)
    assert classifier.match_kernel(AMDGPU + "GPU reset succeeded, trying to resume") is None


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        ((RING_TIMEOUT,), "critical"),
        ((RING_TIMEOUT, RESET_DONE), "warning"),
        ((RING_TIMEOUT, RESET_DONE, RING_TIMEOUT), "critical"),
        ((RING_TIMEOUT, RESET_DONE.replace("43", "83")), "critical"),
    ],
)
def test_a_hang_is_critical_unless_that_gpu_recovered_since(explain, lines, severity):
    assert explain("\n".join(lines)).root.severity == severity


def test_a_page_fault_explains_only_a_hang_that_closely_follows_it(explain):
    assert explain(f"{PAGE_FAULT}\n{RING_TIMEOUT}").root.cause == "illegal_memory_access"
    assert explain(f"{RING_TIMEOUT}\n{PAGE_FAULT}").root.cause == "gpu_hang"
    assert explain(PAGE_FAULT + "\nusb 1-1: new device" * 200 + f"\n{RING_TIMEOUT}").root.cause == "gpu_hang"


def test_a_failing_gpu_outranks_earlier_user_faults_on_another(explain):
    findings = explain(f"{xid(31, slot='07')}\n{xid(94)}").findings
    assert [(found.gpu, found.role) for found in findings] == [(GPU, "root"), ("0000:07:00.0", "independent")]


def test_pcie_errors_count_only_on_a_gpu_s_path(classifier):
    found = classifier.match_kernel(aer(BRIDGE), PATHS)
    assert (found.cause, found.severity, found.gpu, found.subject) == ("pcie_error", "warning", GPU, BRIDGE)
    assert classifier.match_kernel(aer(BRIDGE, "Corrected"), PATHS).severity == "notice"
    assert classifier.match_kernel(aer("0000:43:00.1", driver="snd_hda_intel"), PATHS).gpu == GPU
    assert classifier.match_kernel(aer("0000:40:01.2"), PATHS) is None


def test_with_unknown_paths_only_the_log_can_tie_a_pcie_error_to_a_gpu(explain):
    assert explain(aer(BRIDGE)).root is None
    assert explain(aer(BRIDGE), gpu_paths=PATHS).root.gpu == GPU
    assert explain(aer(GPU, driver="amdgpu")).root.gpu == GPU


def test_the_kernel_log_meets_only_kernel_rules(classifier):
    assert classifier.match_kernel("python[9]: CUDA error: uncorrectable ECC error encountered") is None
