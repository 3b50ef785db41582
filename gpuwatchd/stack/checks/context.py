"""The input that the stack checks of one environment share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.environment import Environment, OpenedDevice, Software
from gpuwatchd.model.findings import Finding, Severity
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import HostStack, Inspection


def managed_gpus(sample: HostSample) -> list[Gpu]:
    """The managed GPUs that jobs run on. A partitioned card is replaced by its partitions."""
    parents = {gpu.parent for gpu in sample.gpus}
    return [
        gpu
        for gpu in sample.gpus
        if gpu.vendor != "cpu" and gpu.state != "unmanaged" and gpu.id not in parents
    ]


@dataclass(frozen=True, kw_only=True)
class StackContext:
    """The input to one environment's stack checks: its software and inspection, and the host."""

    environment: Environment
    software: Software
    inspection: Inspection
    opened: Mapping[str, OpenedDevice]
    host: HostStack
    sample: HostSample

    @property
    def gpus(self) -> list[Gpu]:
        return managed_gpus(self.sample)

    @property
    def driven_gpus(self) -> list[Gpu]:
        """The GPUs of the vendor that this torch is built for."""
        return [gpu for gpu in self.gpus if gpu.vendor == self.software.vendor]

    def arch_of(self, gpu: Gpu) -> str | None:
        device = self.opened.get(gpu.id)
        return gpu.arch or (device.arch if device else None)

    def report(
        self,
        cause: str,
        severity: Severity,
        summary: str,
        *,
        evidence: Iterable[str],
        advice: str,
        subject: str = "",
        gpus: Sequence[Gpu] = (),
    ) -> list[Finding]:
        """One finding if it concerns the whole machine; else one for each of `gpus`, and none for others."""
        found = finding(
            cause,
            environment=self.environment.name,
            severity=severity,
            subject=subject,
            summary=summary,
            evidence=evidence,
            advice=advice,
        )
        if not gpus or 1 < len(gpus) == len(self.gpus):
            return [found]
        return [replace(found, gpu=gpu.id) for gpu in gpus]
