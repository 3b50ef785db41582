"""Whether the ROCm libraries that torch loaded belong to the release that it was built for."""

from gpuwatchd.model.findings import Finding
from gpuwatchd.model.stack import RocmLibrary
from gpuwatchd.stack.checks.context import StackContext
from gpuwatchd.stack.checks.versions import dotted, library_version, numbers

_TOLERATED_MINOR_RELEASES = 1


def rocm_library_findings(context: StackContext) -> list[Finding]:
    build, hip = context.inspection.build, numbers(context.software.runtime_version)[:2]
    if build is None or context.software.vendor != "amd" or len(hip) < 2:
        return []
    rocm = numbers(build.rocm_release)[:2] or hip
    evidence, breaks_abi = [], False
    for library in build.rocm_libraries:
        # Only the HIP runtime's file is named after the version that torch.version.hip gives.
        named = library_version(library.path)[:2] if _is_hip_runtime(library) else ()
        found, expected = (named, hip) if len(named) == 2 else (numbers(library.release)[:2], rocm)
        if len(found) == len(expected) == 2 and _are_far_apart(found, expected):
            evidence.append(f"{library.path} is from ROCm {dotted(found)}")
            breaks_abi |= _is_hip_runtime(library) and found[0] != expected[0]
    if not evidence:
        return []
    variables = context.inspection.variables
    evidence += [
        f"{name}={variables[name]}" for name in ("LD_LIBRARY_PATH", "LD_PRELOAD") if name in variables
    ]
    return context.report(
        "library_mismatch",
        "warning" if breaks_abi and context.driven_gpus else "notice",
        f"torch is built for ROCm {dotted(rocm)} but loads libraries of a distant release",
        subject="rocm",
        gpus=context.driven_gpus,
        evidence=evidence,
        advice="Take the other ROCm out of LD_LIBRARY_PATH and LD_PRELOAD (`module unload rocm`), so that "
        f"a wheel uses its own copies. If torch has none, install ROCm {dotted(rocm)}, or a torch built "
        "for the ROCm that is installed.",
    )


def _is_hip_runtime(library: RocmLibrary) -> bool:
    return "/libamdhip64.so" in library.path


def _are_far_apart(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    return found[0] != expected[0] or abs(found[1] - expected[1]) > _TOLERATED_MINOR_RELEASES
