"""Whether torch's build contains kernels that each GPU can run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuwatchd.model.findings import Finding, Severity
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.stack.checks.context import StackContext
from gpuwatchd.stack.checks.cuda_driver import is_driver_behind
from gpuwatchd.stack.checks.gfx_override import OVERRIDE, arch_for, overrides, value_for
from gpuwatchd.stack.checks.torch_build import install_command

_CUDA_TARGET = re.compile(r"(sm|compute)_([0-9]{2,3})([af]?)")
_GFX = re.compile(r"gfx[0-9]{1,2}[0-9a-f]{2}")
# LLVM's generic targets, and the processors that run each.
_GENERIC_TARGETS = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx94[012]|gfx950",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11[05].",
    "gfx12-generic": "gfx120.",
}

# Severity, summary and advice.
_Problem = tuple[Severity, str, str]


def architecture_findings(context: StackContext) -> Iterator[Finding]:
    build, runtime = context.inspection.build, context.inspection.runtime
    targets = (build.architectures if build else ()) or (runtime.architectures if runtime else ())
    by_arch: defaultdict[str, list[Gpu]] = defaultdict(list)
    for gpu in context.driven_gpus:
        if arch := context.arch_of(gpu):
            by_arch[arch].append(gpu)
    judge = {"amd": _judge_rocm, "nvidia": _judge_cuda}.get(context.software.vendor)
    if judge is None:
        # Which kernels run on which GPU is each vendor's own rule. Without it, only the probes can tell.
        return
    for arch, gpus in by_arch.items():
        if verdict := judge(context, arch, targets, install_command(context, gpus)):
            severity, summary, advice = verdict
            evidence = [
                f"the GPU is {arch}",
                f"torch {context.software.torch} is built for {' '.join(targets)}",
            ]
            yield from context.report(
                "unsupported_arch",
                severity,
                summary,
                subject=arch,
                gpus=gpus,
                evidence=evidence,
                advice=advice,
            )


def _judge_cuda(context: StackContext, arch: str, targets: Sequence[str], install: str) -> _Problem | None:
    device = _CUDA_TARGET.fullmatch(arch)
    parsed = [match for target in targets if (match := _CUDA_TARGET.fullmatch(target))]
    if device is None or not parsed:
        return None
    capability = int(device[2])
    usable = {
        kind: [int(target[2]) for target in parsed if target[1] == kind and _runs_on(target, capability)]
        for kind in ("sm", "compute")
    }
    if usable["sm"]:
        return None
    fix = f"nstall a build that lists {arch}: {install}."
    if not usable["compute"]:
        return "warning", f"torch has no kernels for {arch}", f"I{fix}"
    if is_driver_behind(context):
        summary = f"torch has only PTX for {arch}, and the driver is too old to compile it"
        return "warning", summary, f"Upgrade the driver, or i{fix}"
    summary = f"torch has only PTX for {arch}, which the driver compiles on first use"
    return "notice", summary, f"Jobs start slowly, and libraries without PTX may fail. To avoid that, i{fix}"


def _runs_on(target: re.Match[str], capability: int) -> bool:
    kind, built_for, suffix = target[1], int(target[2]), target[3]
    if suffix == "a":
        return built_for == capability
    any_generation = kind == "compute" and not suffix
    return built_for <= capability and (any_generation or built_for // 10 == capability // 10)


def _judge_rocm(context: StackContext, arch: str, targets: Sequence[str], install: str) -> _Problem | None:
    names = (target.partition(":")[0] for target in targets)
    built = [name for name in names if _GFX.fullmatch(name) or name.endswith("-generic")]
    if not built or not _GFX.fullmatch(arch):
        return None
    forced = {name: arch_for(value) for name, value in overrides(context).items()}
    effective = forced.pop(OVERRIDE, None) or arch
    # An override for one KFD node may be meant for this GPU.
    if any(each and _covers(built, each) for each in (effective, *forced.values())):
        return None
    fix = f"Install a build that lists {arch}: {install}."
    if effective != arch:
        summary = f"torch has no kernels for {effective}, which {OVERRIDE} makes this {arch} GPU pass for"
        return "warning", summary, f"Run `unset {OVERRIDE}`. " + ("" if _covers(built, arch) else fix)
    # Radeon chips of one family share an instruction set. Instinct chips do not.
    relative = arch[:-1] + "0"
    if len(arch) > len("gfx90a") and relative in built:
        fix += f" Failing that, {OVERRIDE}={value_for(relative)} runs the kernels of its relative {relative}."
    return "warning", f"torch has no kernels for {arch}", fix


def _covers(built: Sequence[str], arch: str) -> bool:
    generic = (_GENERIC_TARGETS[target] for target in built if target in _GENERIC_TARGETS)
    return arch in built or any(re.fullmatch(pattern, arch) for pattern in generic)
