"""Whether an environment sees the GPUs that the machine has."""

from collections.abc import Iterator

from gpuwatchd.host.vendors import vendor_named
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.stack.checks.context import StackContext
from gpuwatchd.stack.checks.gfx_override import arch_for, overrides

# The values of a container runtime's variable that single out no GPU.
_NO_SELECTION = ("all", "void", "none", "")


def mask_findings(context: StackContext) -> Iterator[Finding]:
    runtime = context.inspection.runtime
    seen = [f"torch sees {runtime.devices} of {len(_usable(context))} GPUs"] if runtime else []
    for name, value in _masks(context).items():
        yield from context.report(
            "visibility_mask",
            "notice",
            f"{name} decides which GPUs jobs in this environment see",
            subject=name,
            evidence=[f"{name}={value}", *seen],
            advice=f"Unless it is meant to be there, run `unset {name}`, or remove it from the profile, "
            "image or `env` table that sets it.",
        )


def count_findings(context: StackContext) -> list[Finding]:
    gpus, runtime = _usable(context), context.inspection.runtime
    if not gpus or (runtime and runtime.devices >= len(gpus)):
        return []
    visibility = vendor_named(context.software.vendor).visibility
    if lacking := _missing_nodes(context):
        paths = sorted({path for missing in lacking.values() for path in missing})
        return context.report(
            "no_visible_device",
            "warning",
            f"The environment was not given {', '.join(paths)}",
            subject="nodes",
            gpus=list(lacking),
            evidence=[f"the host has {path}, and the environment does not" for path in paths],
            advice=f"Start a container with {visibility.container_options}; in a service, drop "
            "PrivateDevices=.",
        )
    if runtime is None or runtime.devices >= _fewest_left_by_masks(context):
        return []
    summary = (
        f"torch sees {runtime.devices} of the machine's {len(gpus)} {context.software.vendor.upper()} GPUs"
    )
    evidence = [f"the host has {', '.join(gpu.id for gpu in gpus)}", *runtime.complaints]
    evidence += [f"{name}={value} does not hide so many" for name, value in _masks(context).items()]
    if runtime.devices and (advice := visibility.partition_advice) and any(gpu.parent for gpu in gpus):
        return context.report(
            "no_visible_device", "notice", summary, subject="count", evidence=evidence, advice=advice
        )
    return context.report(
        "no_visible_device",
        "warning",
        summary,
        subject="count",
        gpus=gpus,
        evidence=evidence,
        advice=_advice(context),
    )


def _usable(context: StackContext) -> list[Gpu]:
    """A GPU in any other state has a finding of its own."""
    return [gpu for gpu in context.driven_gpus if gpu.state in ("ready", "suspended")]


def _masks(context: StackContext) -> dict[str, str]:
    variables = context.inspection.variables
    vendors = sorted({gpu.vendor for gpu in context.driven_gpus or context.gpus})
    settings = [vendor_named(vendor).visibility for vendor in vendors]
    names = [name for each in settings for name in each.variables]
    if context.environment.kind == "command":
        outer = filter(None, (each.container_variable for each in settings))
        names = [name for name in outer if variables.get(name, "") not in _NO_SELECTION] + names
    return {name: variables[name] for name in names if name in variables}


def _fewest_left_by_masks(context: StackContext) -> int:
    """The fewest GPUs that the visibility variables can leave visible.

    Each mask indexes what the one before it left. Only a list of distinct indices guarantees any GPU.
    """
    left = len(_usable(context))
    for value in _masks(context).values():
        entries = value.split(",")
        plain = len(set(entries)) == len(entries) and set(entries) <= set(map(str, range(left)))
        left = len(entries) if plain else 0
    return left


def _missing_nodes(context: StackContext) -> dict[Gpu, list[str]]:
    """For each GPU, the device files that the host has and the environment lacks."""
    vendor = vendor_named(context.software.vendor)
    own, runtime = context.inspection.nodes, context.inspection.runtime
    # Under a sysroot the two /dev folders need not be comparable, unless the runtime agrees.
    if own is None or vendor.nodes.made_on_first_use or not (context.host.own_root or runtime):
        return {}
    absent = {node.path for node in context.host.nodes} - {node.path for node in own}
    if runtime and runtime.devices and absent.intersection(vendor.nodes.shared):
        return {}
    missing = {gpu: [path for path in vendor.nodes_of(gpu) if path in absent] for gpu in _usable(context)}
    return {gpu: paths for gpu, paths in missing.items() if paths}


def _advice(context: StackContext) -> str:
    invalid = [name for name, value in overrides(context).items() if arch_for(value) is None]
    if invalid and context.software.vendor == "amd":
        return f"Run `unset {' '.join(invalid)}`: ROCm does not start with a value that is not a version."
    visibility = vendor_named(context.software.vendor).visibility
    if context.environment.kind == "command":
        return f"Start a container with {visibility.container_options}. {visibility.advice}"
    return visibility.advice
