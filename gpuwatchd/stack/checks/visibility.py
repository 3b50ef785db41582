"""Whether an environment sees the GPUs that the machine has."""

from collections.abc import Iterator

from gpuwatchd.host.vendors import vendor_named
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.stack.checks.context import Scene
from gpuwatchd.stack.checks.gfx_override import arch_for, overrides

# The values of a container runtime's variable that single out no GPU.
_NO_SELECTION = ("all", "void", "none", "")


def mask_findings(scene: Scene) -> Iterator[Finding]:
    runtime = scene.inspection.runtime
    seen = [f"torch sees {runtime.devices} of {len(_usable(scene))} GPUs"] if runtime else []
    for name, value in _masks(scene).items():
        yield from scene.report(
            "visibility_mask",
            "notice",
            f"{name} decides which GPUs jobs in this environment see",
            subject=name,
            evidence=[f"{name}={value}", *seen],
            advice=f"Unless it is meant to be there, run `unset {name}`, or remove it from the profile, "
            "image or `env` table that sets it.",
        )


def count_findings(scene: Scene) -> list[Finding]:
    gpus, runtime = _usable(scene), scene.inspection.runtime
    if not gpus or (runtime and runtime.devices >= len(gpus)):
        return []
    visibility = vendor_named(scene.software.vendor).visibility
    if lacking := _missing_nodes(scene):
        paths = sorted({path for missing in lacking.values() for path in missing})
        return scene.report(
            "no_visible_device",
            "warning",
            f"The environment was not given {', '.join(paths)}",
            subject="nodes",
            gpus=list(lacking),
            evidence=[f"the host has {path}, and the environment does not" for path in paths],
            advice=f"Start a container with {visibility.container_options}; in a service, drop "
            "PrivateDevices=.",
        )
    if runtime is None or runtime.devices >= _fewest_left_by_masks(scene):
        return []
    summary = (
        f"torch sees {runtime.devices} of the machine's {len(gpus)} {scene.software.vendor.upper()} GPUs"
    )
    evidence = [f"the host has {', '.join(gpu.id for gpu in gpus)}", *runtime.complaints]
    evidence += [f"{name}={value} does not hide so many" for name, value in _masks(scene).items()]
    if runtime.devices and (advice := visibility.partition_advice) and any(gpu.parent for gpu in gpus):
        return scene.report(
            "no_visible_device", "notice", summary, subject="count", evidence=evidence, advice=advice
        )
    return scene.report(
        "no_visible_device",
        "warning",
        summary,
        subject="count",
        gpus=gpus,
        evidence=evidence,
        advice=_advice(scene),
    )


def _usable(scene: Scene) -> list[Gpu]:
    """A GPU in any other state has a finding of its own."""
    return [gpu for gpu in scene.driven_gpus if gpu.state in ("ready", "suspended")]


def _masks(scene: Scene) -> dict[str, str]:
    variables = scene.inspection.variables
    vendors = sorted({gpu.vendor for gpu in scene.driven_gpus or scene.gpus})
    settings = [vendor_named(vendor).visibility for vendor in vendors]
    names = [name for each in settings for name in each.variables]
    if scene.environment.kind == "command":
        outer = filter(None, (each.container_variable for each in settings))
        names = [name for name in outer if variables.get(name, "") not in _NO_SELECTION] + names
    return {name: variables[name] for name in names if name in variables}


def _fewest_left_by_masks(scene: Scene) -> int:
    """Each mask indexes what the one before it left. Only a list of distinct indices promises anything."""
    left = len(_usable(scene))
    for value in _masks(scene).values():
        entries = value.split(",")
        plain = len(set(entries)) == len(entries) and set(entries) <= set(map(str, range(left)))
        left = len(entries) if plain else 0
    return left


def _missing_nodes(scene: Scene) -> dict[Gpu, list[str]]:
    """For each GPU, the device files that the host has and the environment lacks."""
    vendor = vendor_named(scene.software.vendor)
    own, runtime = scene.inspection.nodes, scene.inspection.runtime
    # Under a sysroot the two /dev folders need not be comparable, unless the runtime agrees.
    if own is None or vendor.nodes.made_on_first_use or not (scene.host.own_root or runtime):
        return {}
    absent = {node.path for node in scene.host.nodes} - {node.path for node in own}
    if runtime and runtime.devices and absent.intersection(vendor.nodes.shared):
        return {}
    missing = {gpu: [path for path in vendor.nodes_of(gpu) if path in absent] for gpu in _usable(scene)}
    return {gpu: paths for gpu, paths in missing.items() if paths}


def _advice(scene: Scene) -> str:
    invalid = [name for name, value in overrides(scene).items() if arch_for(value) is None]
    if invalid and scene.software.vendor == "amd":
        return f"Run `unset {' '.join(invalid)}`: ROCm does not start with a value that is not a version."
    visibility = vendor_named(scene.software.vendor).visibility
    if scene.environment.kind == "command":
        return f"Start a container with {visibility.container_options}. {visibility.advice}"
    return visibility.advice
