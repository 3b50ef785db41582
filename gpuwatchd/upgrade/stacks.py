"""Describing the stack under the probes: the host's part, each GPU's and each environment's."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

import msgspec

from gpuwatchd.config.loader import Configuration
from gpuwatchd.host.firmware import read_firmware
from gpuwatchd.host.stack.installed import read_installed
from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.snapshot import SnapshotGpu, Stack
from gpuwatchd.model.telemetry import Readings

# These come and go with the load or a fault, so they are recorded, but are no change of stack by themselves.
_RESTLESS = ("pcie_width", "links_up")
_ASSIGNMENT = re.compile(r"(KEY|TOKEN|SECRET|PASS|CRED|AUTH)(\w*)=.*", re.IGNORECASE | re.DOTALL)


class StackReader:
    def __init__(self, configuration: Configuration) -> None:
        self._sysroot = os.path.realpath(configuration.sysroot).rstrip("/")
        self._timeout = configuration.settings.telemetry.timeout
        # Firmware changes only when a driver is loaded, so it is kept by address, boot and driver.
        self._firmware: dict[tuple[str, str | None, str | None], dict[str, str]] = {}

    def host(self, sample: HostSample) -> Stack:
        amd = any(gpu.vendor == "amd" and gpu.state != "unmanaged" for gpu in sample.gpus)
        read = _present({"kernel": sample.kernel_release, "cuda_driver": sample.cuda_version})
        return read | read_installed(self._sysroot, amd=amd)

    def gpus(self, gpus: Sequence[Gpu], sample: HostSample) -> list[SnapshotGpu]:
        keys = {gpu.id: (gpu.pci_address, sample.boot_id, gpu.driver) for gpu in gpus}
        awake = (keys[gpu.id] for gpu in gpus if gpu.state == "ready" and gpu.vendor != "cpu")
        unread = [key for key in awake if key not in self._firmware]
        found = read_firmware(self._sysroot, list(dict.fromkeys(key[0] for key in unread)), self._timeout)
        # A card that did not answer is not asked again, so that no second child piles up on it.
        self._firmware |= {key: found.get(key[0], {}) for key in unread}
        return [_describe_gpu(gpu, sample, self._firmware.get(keys[gpu.id], {})) for gpu in gpus]


def environment_stack(environment: Environment, software: Software | None) -> Stack:
    # A container's command line may hand it a token.
    words = [_ASSIGNMENT.sub(r"\1\2=…", word) for word in environment.argv]
    started = {"interpreter": shlex.join(words) if environment.kind == "command" else environment.argv[0]}
    if software is None:
        return started
    versions = {
        "python": software.python,
        "torch": software.torch,
        "runtime": software.runtime,
        "transformers": software.transformers,
    }
    return started | _present(versions) | software.components


def stack_digest(host: Stack, environment: Stack) -> str:
    return hashlib.sha256(msgspec.json.encode((host, environment), order="sorted")).hexdigest()[:16]


def steady(gpu_stack: Stack) -> Stack:
    return {key: value for key, value in gpu_stack.items() if key not in _RESTLESS}


def _describe_gpu(gpu: Gpu, sample: HostSample, firmware: dict[str, str]) -> SnapshotGpu:
    readings = sample.readings.get(gpu.pci_address, Readings())
    stack = {
        "arch": gpu.arch,
        "driver": gpu.driver,
        "vbios": gpu.vbios,
        **{f"firmware.{block}": version for block, version in firmware.items()},
        "power_cap": readings.power_cap_watts and f"{readings.power_cap_watts:g} W",
        "pcie_width": readings.pcie.width and f"x{readings.pcie.width}",
        "pcie_max_width": readings.pcie.max_width and f"x{readings.pcie.max_width}",
        "links_up": readings.links and f"{sum(link.up for link in readings.links)} of {len(readings.links)}",
    }
    return SnapshotGpu(
        id=gpu.id,
        vendor=gpu.vendor,
        name=gpu.name,
        uuid=gpu.uuid,
        state=gpu.state,
        state_reason=gpu.state_reason,
        stack=_present(stack),
    )


def _present(values: Mapping[str, object]) -> Stack:
    return {key: str(value) for key, value in values.items() if value}
