"""All stack findings that hold now, for the host and for one environment."""

from collections.abc import Iterator

from gpuwatchd.model.findings import Finding
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import HostStack
from gpuwatchd.stack.checks.amdgpu_ids import environment_table_findings, host_table_findings
from gpuwatchd.stack.checks.architecture import architecture_findings
from gpuwatchd.stack.checks.context import Scene
from gpuwatchd.stack.checks.cuda_driver import driver_findings
from gpuwatchd.stack.checks.gfx_override import override_findings
from gpuwatchd.stack.checks.kernel import kernel_findings
from gpuwatchd.stack.checks.permissions import host_permission_findings, permission_findings
from gpuwatchd.stack.checks.rocm_libraries import rocm_library_findings
from gpuwatchd.stack.checks.storage import (
    cache_findings,
    host_shared_memory_findings,
    shared_memory_findings,
)
from gpuwatchd.stack.checks.torch_build import build_findings
from gpuwatchd.stack.checks.visibility import count_findings, mask_findings


def host_findings(host: HostStack, sample: HostSample) -> list[Finding]:
    return [
        *host_permission_findings(host, sample),
        *kernel_findings(host, sample),
        *host_shared_memory_findings(host.shared_memory, sample),
        *host_table_findings(host),
    ]


def scene_findings(scene: Scene) -> list[Finding]:
    refusals, driver = list(permission_findings(scene)), driver_findings(scene)
    # Either one hides GPUs from the runtime, and is the better account of why.
    count_explained = bool(refusals) or any(each.severity == "warning" for each in driver)
    return [
        *build_findings(scene),
        *refusals,
        *driver,
        *([] if count_explained else count_findings(scene)),
        *architecture_findings(scene),
        *rocm_library_findings(scene),
        *override_findings(scene),
        *mask_findings(scene),
        *shared_memory_findings(scene),
        *cache_findings(scene),
        *environment_table_findings(scene),
        *_unfinished_findings(scene),
    ]


def _unfinished_findings(scene: Scene) -> Iterator[Finding]:
    for part, reason in scene.inspection.failures.items():
        yield from scene.report(
            "unclassified",
            "notice",
            f"The stack check of this environment's {part.replace('_', ' ')} did not finish",
            subject=part,
            evidence=[reason],
            advice="Nothing is known against the environment, but that check says nothing for it either. "
            "If it gave no answer, look for a stuck driver (`dmesg`) or file server (`df`).",
        )
