"""Checks for a kernel that is too old, and for a GPU module whose upgrade awaits a reboot."""

from collections.abc import Iterator

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import HostStack
from gpuwatchd.stack.checks.versions import numbers

_OLDEST_SAFE_KERNEL = (5, 5)


def kernel_findings(host: HostStack, sample: HostSample) -> Iterator[Finding]:
    release = numbers(sample.kernel_release)
    if len(release) >= 2 and release < _OLDEST_SAFE_KERNEL:
        yield finding("kernel_too_old", evidence=[f"the running kernel is {sample.kernel_release}"])
    for module in host.modules.values():
        loaded, on_disk = numbers(module.loaded_version), numbers(module.disk_version)
        # AMD's module may add numbers to the version that DKMS knows it by.
        shared = min(len(loaded), len(on_disk))
        if on_disk and not (loaded and loaded[:shared] == on_disk[:shared]):
            running = module.loaded_version or "the kernel's own"
            yield finding(
                "reboot_pending",
                subject=module.name,
                summary=f"{module.name} {module.disk_version} awaits a reboot; {running} is still loaded",
                evidence=[f"{module.disk_path} is version {module.disk_version}", f"loaded: {running}"],
            )
