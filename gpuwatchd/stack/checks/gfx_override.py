"""Checks HSA_OVERRIDE_GFX_VERSION, which makes ROCm load another architecture's kernels."""

import re
from collections.abc import Iterator

from gpuwatchd.model.findings import Finding
from gpuwatchd.stack.checks.context import StackContext

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def overrides(context: StackContext) -> dict[str, str]:
    """The variable itself, and its forms that end in one KFD node's number."""
    variables = context.inspection.variables
    return {name: value for name, value in variables.items() if re.fullmatch(rf"{OVERRIDE}(_\d+)?", name)}


def arch_for(value: str) -> str | None:
    """gfx90a for "9.0.10"."""
    match = re.fullmatch(r"\s*([0-9]{1,2})\.([0-9]{1,3})\.([0-9]{1,3})", value)
    return f"gfx{int(match[1])}{int(match[2]):x}{int(match[3]):x}" if match else None


def value_for(arch: str) -> str:
    return f"{arch[3:-2]}.{int(arch[-2], 16)}.{int(arch[-1], 16)}"


def override_findings(context: StackContext) -> Iterator[Finding]:
    gpus = [gpu for gpu in context.gpus if gpu.vendor == "amd"]
    real = sorted({gpu.arch for gpu in gpus if gpu.arch})
    for name, value in overrides(context).items() if gpus else ():
        arch = arch_for(value)
        summary = f"{name} makes ROCm treat the GPU as {arch}"
        if arch is None:
            summary = f"{name} is not a version, which can stop ROCm from finding any GPU"
            advice = f"Run `unset {name}`, or give it three numbers, such as 11.0.0 for gfx1100."
        elif real == [arch]:
            summary = f"{name} is set to the GPU's own architecture, {arch}"
            advice = f"It changes nothing now, but would break on another card: `unset {name}`."
        elif name == OVERRIDE and any(_generation(each) != _generation(arch) for each in real):
            advice = f"Kernels of another GPU generation hang, crash or give wrong numbers: `unset {name}`."
        else:
            advice = (
                "A close relative's kernels usually work, and the probes tell whether they do. "
                f"Run `unset {name}` once torch.cuda.get_arch_list() includes the GPU's real architecture."
            )
        evidence = [f"{name}={value}", *(f"the hardware is {each}" for each in real)]
        yield from context.report(
            "gfx_override", "notice", summary, subject=name, evidence=evidence, advice=advice
        )


def _generation(arch: str) -> str:
    return arch[:-2]
