"""A build of torch against the GPUs, the driver and the libraries that it meets."""

import pytest

from tests.support.stack import amd, judge, machine, nvidia, verdicts


def severities(findings, cause):
    return [each.severity for each in findings if each.cause == cause]


@pytest.mark.parametrize(
    ("gpu", "vendor", "index"),
    [
        (amd(), "cpu", "rocm6.4"),
        (amd(arch="gfx950"), "nvidia", "rocm7.0"),
        (nvidia(), "amd", "cu128"),
        (nvidia(arch="sm_70"), "cpu", "cu126"),
        (nvidia(driver="470.256.02"), "cpu", "cu118"),
    ],
)
def test_the_wrong_build_is_given_a_command_that_suits_the_gpu_and_driver(gpu, vendor, index):
    (found,) = judge(machine(gpu), vendor)
    assert (found.cause, found.severity, found.gpu) == ("wrong_torch_build", "warning", gpu.id)
    assert "/srv/lab/bin/python -m pip install" in found.advice
    assert f"/whl/{index}`" in found.advice


def test_the_other_vendors_gpus_on_a_mixed_machine_are_a_notice():
    (found,) = judge(machine(amd(), nvidia()), "nvidia")
    assert (found.severity, found.gpu) == ("notice", amd().id)


@pytest.mark.parametrize("vendor", ["cpu", "amd", "nvidia"])
def test_any_build_suits_a_machine_without_a_managed_gpu(vendor):
    assert judge(machine(amd(state="unmanaged")), vendor, variables={"CUDA_VISIBLE_DEVICES": ""}) == []


@pytest.mark.parametrize(
    ("arch", "targets", "expected"),
    [
        ("sm_80", "sm_75 sm_80", []),
        ("sm_90", "sm_90a", []),
        ("sm_90", "", []),
        ("sm_89", "sm_80 sm_86 sm_90", []),
        ("sm_103", "sm_100f", []),
        ("sm_120", "sm_90 compute_90", ["notice"]),
        ("sm_120", "sm_90 compute_90a compute_100f", ["warning"]),
        ("sm_103", "sm_100a", ["warning"]),
        ("sm_80", "sm_86 compute_86", ["warning"]),
        ("sm_61", "sm_75 sm_120 compute_120", ["warning"]),
    ],
)
def test_cuda_architectures(arch, targets, expected):
    findings = judge(machine(nvidia(arch=arch)), "nvidia", build={"architectures": targets.split()})
    assert severities(findings, "unsupported_arch") == expected


def test_ptx_is_of_no_use_to_a_driver_older_than_it():
    sample = machine(nvidia(arch="sm_90", driver="535.183.01"))
    findings = judge(sample, "nvidia", build={"architectures": ["sm_86", "compute_86"]})
    assert severities(findings, "unsupported_arch") == ["warning"]


@pytest.mark.parametrize(
    ("arch", "variables", "expected"),
    [
        ("gfx90a", {}, []),
        ("gfx1151", {}, []),
        ("gfx942", {}, ["warning"]),
        ("gfx1031", {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, []),
        ("gfx1031", {"HSA_OVERRIDE_GFX_VERSION_1": "10.3.0"}, []),
        ("gfx908", {"HSA_OVERRIDE_GFX_VERSION": "9.0.10"}, []),
        ("gfx90a", {"HSA_OVERRIDE_GFX_VERSION": "9.4.2"}, ["warning"]),
    ],
)
def test_rocm_architectures(arch, variables, expected):
    build = {"architectures": ["gfx90a:xnack-", "gfx1030", "gfx11-generic"]}
    findings = judge(machine(amd(arch=arch)), "amd", build=build, variables=variables)
    assert severities(findings, "unsupported_arch") == expected
    assert severities(findings, "gfx_override") == ["notice"] * len(variables)


def test_only_the_uncovered_gpu_is_degraded_and_its_relative_is_named():
    sample = machine(amd(0), amd(1, arch="gfx1031"))
    (found,) = judge(sample, "amd", build={"architectures": ["gfx90a", "gfx1030"]})
    assert found.gpu == amd(1).id
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in found.advice


@pytest.mark.parametrize(
    ("value", "words"),
    [("gfx90a", "three numbers"), ("9.0.10", "changes nothing"), ("11.0.0", "another GPU generation")],
)
def test_advice_on_an_override_depends_on_its_value(value, words):
    (found,) = judge(machine(amd()), "amd", variables={"HSA_OVERRIDE_GFX_VERSION": value})
    assert words in found.advice


@pytest.mark.parametrize(
    ("driver", "cuda", "expected"),
    [
        ("550.54.15", "12.4", []),
        ("550.54.15", "11.8", []),
        ("595.45.04", "13.2", []),
        (None, "12.4", []),
        ("525.60.13", "12.8", ["notice"]),
        ("470.256.02", "12.1", ["warning"]),
        ("575.57.08", "13.0", ["warning"]),
        ("418.87.01", "10.2", ["warning"]),
    ],
)
def test_driver_against_torchs_cuda(driver, cuda, expected):
    findings = judge(machine(nvidia(driver=driver)), "nvidia", runtime_version=cuda)
    assert severities(findings, "driver_too_old") == expected


def test_the_drivers_own_word_outranks_our_table():
    sample = machine(nvidia(driver="595.45.04"), cuda_version="13.2")
    assert verdicts(judge(sample, "nvidia", runtime_version="14.0")) == [("driver_too_old", "warning")]


@pytest.mark.parametrize(("devices", "severity"), [(1, "notice"), (0, "warning")])
def test_a_forward_compatible_libcuda_counts_if_it_works(devices, severity):
    runtime = {"devices": devices, "libcuda": "/usr/local/cuda/compat/libcuda.so.550.54.15"}
    findings = judge(machine(nvidia(driver="470.256.02")), "nvidia", runtime=runtime)
    assert verdicts(findings) == [("driver_too_old", severity)]


@pytest.mark.parametrize(
    ("library", "release", "expected"),
    [
        ("libamdhip64.so", None, []),
        ("libamdhip64.so.6.3.60300", "6.3.0", []),
        ("libamdhip64.so.6.4.60401", "6.4.1", ["notice"]),
        ("libamdhip64.so.5.4.50403", None, ["warning"]),
        ("libamdhip64.so.7", "7.0.2", ["warning"]),
        ("librocblas.so.4.2.60204", "6.2.4", []),
        ("libhsa-runtime64.so.1.18.70002", "7.0.2", ["notice"]),
    ],
)
def test_loaded_rocm_libraries_against_a_build_for_6_2(library, release, expected):
    build = {"rocm_libraries": [{"path": f"/opt/rocm/lib/{library}", "release": release}]}
    assert severities(judge(machine(amd()), "amd", build=build), "library_mismatch") == expected
