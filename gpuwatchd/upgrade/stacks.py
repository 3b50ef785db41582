"""Describing the stack under the probes: the host's part, each GPU's and each environment's."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

import msgspec

from gpuwatchd.config.loader import Configuration
from gpuwatchd.host.firmware import read_firmware
from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.fabric import FabricPort
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.snapshot import SnapshotGpu, Stack
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.probing.installation import versions_of
from gpuwatchd.stack.readers.installed import read_installed

# These come and go with the load or a fault, so they are recorded, but are no change of stack by themselves.
_VOLATILE = ("pcie_width", "links_up")
_FROM_THE_DRIVER = "cuda_driver"
_SECRET_NAME = r"(?i:[\w-]*(?:key|token|secret|pass|cred|auth)[\w-]*)"
# Any variable may contain a secret. Those that matter to a GPU are reported by the worker.
_ASSIGNMENT = re.compile(rf"(\b(?:[A-Z][A-Z0-9_]*|{_SECRET_NAME})=|(?<!\S)--{_SECRET_NAME}\s).*", re.DOTALL)
_SECRET_OPTION = re.compile(rf"--{_SECRET_NAME}")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


class StackReader:
    """Reads the host's and each GPU's part of the stack."""

    def __init__(self, configuration: Configuration) -> None:
        self._sysroot = os.path.realpath(configuration.sysroot).rstrip("/")
        self._timeout = configuration.settings.telemetry.timeout
        # Firmware changes only when a driver is loaded, so it is kept by address, boot and driver.
        self._firmware: dict[tuple[str, str | None, str | None], dict[str, str]] = {}

    def host(self, sample: HostSample) -> Stack:
        vendors = {gpu.vendor for gpu in sample.gpus if gpu.state != "unmanaged"}
        read = _present({"kernel": sample.kernel_release, _FROM_THE_DRIVER: sample.cuda_version})
        return read | read_installed(self._sysroot, vendors)

    def gpus(self, gpus: Sequence[Gpu], sample: HostSample) -> list[SnapshotGpu]:
        keys = {gpu.id: (gpu.pci_address, sample.boot_id, gpu.driver) for gpu in gpus}
        awake = (gpu for gpu in gpus if gpu.state == "ready" and gpu.vendor != "cpu")
        unread = [gpu for gpu in awake if keys[gpu.id] not in self._firmware]
        found = read_firmware(self._sysroot, {gpu.pci_address: gpu.vendor for gpu in unread}, self._timeout)
        # A card that did not answer is not asked again, so that no second child piles up on it.
        self._firmware |= {keys[gpu.id]: found.get(gpu.pci_address, {}) for gpu in unread}
        return [_describe_gpu(gpu, sample, self._firmware.get(keys[gpu.id], {})) for gpu in gpus]


def environment_stack(environment: Environment, software: Software | None) -> Stack:
    argv = environment.argv
    started = {"interpreter": _without_secrets(argv) if environment.kind == "command" else argv[0]}
    if software is None:
        return started
    versions = {
        "python": software.python,
        "torch": software.torch,
        "runtime": software.runtime,
        "transformers": software.transformers,
    }
    return started | _present(versions) | software.components


def fabric_stack(ports: Sequence[FabricPort]) -> Stack:
    """Each adapter's firmware and each port's link. A change of them starts no new baseline."""
    firmware = {f"fabric.{port.device}.firmware": port.firmware for port in ports}
    return _present(firmware | {f"fabric.{port.name}": port.link for port in ports})


def is_same_build(one: Software, other: Software) -> bool:
    """Whether two workers ran the same software. Variables are ignored, as a wrapper may vary them."""
    installed = [
        {key: value for key, value in each.components.items() if not key.startswith("variable.")}
        for each in (one, other)
    ]
    return versions_of(one) == versions_of(other) and installed[0] == installed[1]


def stack_digest(stack: Stack) -> str:
    return hashlib.sha256(msgspec.json.encode(stack, order="sorted")).hexdigest()[:16]


def host_digest(host: Stack) -> str:
    return stack_digest({key: value for key, value in host.items() if key != _FROM_THE_DRIVER})


def driver_readings(host: Stack, gpu: Stack) -> Stack:
    """The stable values that the driver reports. Any may be missing while a GPU sleeps or fails."""
    told = gpu | {key: value for key, value in host.items() if key == _FROM_THE_DRIVER}
    return {key: value for key, value in told.items() if key not in _VOLATILE}


def _without_secrets(argv: Sequence[str]) -> str:
    """The command line with possible secrets masked, since one for a container may pass a token."""
    return shlex.join(
        "…" if _SECRET_OPTION.fullmatch(previous) else _ASSIGNMENT.sub(r"\1…", _LOGIN.sub("…@", word))
        for previous, word in zip(("", *argv), argv, strict=False)
    )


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
