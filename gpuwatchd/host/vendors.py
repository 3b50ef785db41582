"""The vendor protocol, and the vendors that implement it.

A vendor is a folder beside this file whose `vendor.py` defines `VENDOR`, a `GpuVendor`. Every process imports
those modules, so they leave the vendor's library, and the code that reads it, to `open_source`.
"""

import importlib
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from gpuwatchd.host.attributes import read_label
from gpuwatchd.model.gpu import Gpu

if TYPE_CHECKING:
    from gpuwatchd.config.telemetry import TelemetrySettings
    from gpuwatchd.host.protocol import SamplerReport, Source
    from gpuwatchd.host.sampler_process import SamplerProcess


class UnknownVendorError(LookupError):
    """No vendor's folder has this name or driver."""


class TorchBackend(Struct, frozen=True, kw_only=True):
    """How torch drives a vendor's GPUs. A worker receives it in its request."""

    # As in "a ROCm build".
    name: str
    # The attribute of torch.version that only such a build sets, to its runtime's version.
    version_attribute: str
    # The type of its torch.device, which also names its device module: "cuda" for torch.cuda.
    device_type: str
    # Whether the bytes of a device's `uuid` property are the ASCII codes of the GPU's hex digits.
    uuid_is_ascii: bool = False


class DeviceNodes(Struct, frozen=True, kw_only=True):
    """A vendor's files under /dev. A pattern is a path whose last part is a regular expression."""

    # Every file that a job may need.
    patterns: tuple[str, ...]
    # The paths that a job needs whichever GPU it uses.
    shared: tuple[str, ...] = ()
    # A pattern directly under /dev that shows a GPU to be there even when no driver lists one.
    gpu_sign: str | None = None
    # A pattern for the cards' own files, if `GpuVendor.nodes_of` cannot tell which is whose.
    per_card: str | None = None
    # If so, an environment that lacks a file has not necessarily been denied it.
    made_on_first_use: bool = False
    # How to open them to ordinary users, with {paths} for those that are closed.
    permission_advice: str = "Run `sudo chmod 666 {paths}`; a udev rule makes that last."


class Visibility(Struct, frozen=True, kw_only=True):
    """What decides which of a vendor's GPUs a process sees, and what to advise when it sees too few."""

    # The variable that takes a list of `Gpu.selector`.
    variable: str
    # Others that narrow what it leaves, in the order in which they apply.
    further_variables: tuple[str, ...] = ()
    # One that the vendor's container runtime reads, before any of those.
    container_variable: str | None = None
    # Completes "Start a container with".
    container_options: str = "the GPUs' device files"
    advice: str = "Compare what the vendor's tools list in the environment and on the host."
    # Set if a process cannot see all of a card's partitions at once, so that seeing fewer is no fault.
    partition_advice: str | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        return self.variable, *self.further_variables


class Supplement(Protocol):
    """A second library that fills gaps in a sample. It is asked apart, so its crash loses nothing else."""

    def add_to(self, sampled: "SamplerReport", sampler: "SamplerProcess") -> None: ...


class GpuVendor(Protocol):
    """Everything that generic code knows about one vendor's GPUs. Subclass it to inherit the defaults."""

    # The folder's name, which is stored and exported as `Gpu.vendor`.
    name: str
    pci_id: int
    # The kernel driver that offers compute.
    driver: str
    nodes: DeviceNodes
    visibility: Visibility
    torch: TorchBackend
    # How the names of its runtime's variables start. A worker that runs as another user inherits these.
    variable_prefixes: tuple[str, ...] = ()
    # How the names of its Python packages start. Replacing one changes an environment.
    package_prefixes: tuple[str, ...] = ()
    # A regular expression for what distributions append to the driver's name in its module's file name.
    module_suffix: str = ""
    # Whether a partitioned card's links to other GPUs are down by design.
    partitioning_disables_links: bool = False

    @abstractmethod
    def open_source(self, sysroot: str) -> "Source":
        """The reader of its GPUs. Only the sampler calls this, on every machine, with such GPUs or not."""

    def supplement(self, settings: "TelemetrySettings") -> Supplement | None:
        return None

    def pinning_variables(self, selectors: str | None, count: int) -> dict[str, str | None]:
        """The variables that show a worker only the `count` GPUs in `selectors`. None removes one."""
        return {**dict.fromkeys(self.visibility.further_variables), self.visibility.variable: selectors}

    def is_integrated(self, gpu: Gpu) -> bool:
        """Whether it is part of the CPU, and so left unmanaged beside a discrete card."""
        return False

    def nodes_of(self, gpu: Gpu) -> list[str]:
        """The device files that a job on `gpu` is known to need."""
        return [*self.nodes.shared, *([f"/dev/dri/{gpu.render_node}"] if gpu.render_node else [])]

    def gres_file(self, sysroot: str, gpu: Gpu) -> str | None:
        """The base name of the device file by which Slurm's gres.conf lists `gpu`."""
        return gpu.render_node

    def create_device_nodes(self, sysroot: str, tool_path: str) -> list[str]:
        """Make the files that neither the kernel nor udev makes, and return what went wrong."""
        return []

    def module_version(self, sysroot: str) -> str | None:
        """The version of the kernel module that is loaded."""
        return read_label(f"{sysroot}/sys/module/{self.driver}/version")

    def firmware_versions(self, sysroot: str, address: str) -> dict[str, str]:
        """A card's firmware versions by block. It may hang: the caller is a child with a deadline."""
        return {}

    def installed_releases(self, sysroot: str) -> Mapping[str, str | None]:
        """The versions of its toolkits on the host, by their keys in a snapshot."""
        return {}


@cache
def all_vendors() -> Sequence[GpuVendor]:
    """In the order of their names."""
    here = os.path.dirname(__file__)
    folders = (name for name in os.listdir(here) if os.path.isfile(f"{here}/{name}/vendor.py"))
    return tuple(map(_load, sorted(folders)))


def vendor_named(name: str) -> GpuVendor:
    for vendor in all_vendors():
        if vendor.name == name:
            return vendor
    raise UnknownVendorError(f"unknown GPU vendor {name!r}: there is no gpuwatchd/host/{name}/vendor.py")


def vendor_with_driver(driver: str) -> GpuVendor:
    for vendor in all_vendors():
        if vendor.driver == driver:
            return vendor
    raise UnknownVendorError(f"no GPU vendor has the driver {driver!r}")


def compute_drivers() -> list[str]:
    return [vendor.driver for vendor in all_vendors()]


def variable_prefixes() -> tuple[str, ...]:
    return tuple(prefix for vendor in all_vendors() for prefix in vendor.variable_prefixes)


def _load(folder: str) -> GpuVendor:
    vendor: GpuVendor = importlib.import_module(f"{__package__}.{folder}.vendor").VENDOR
    if missing := [field for field in GpuVendor.__annotations__ if not hasattr(vendor, field)]:
        raise TypeError(f"the vendor in gpuwatchd/host/{folder} lacks {', '.join(missing)}")
    if vendor.name != folder:
        raise TypeError(f"the vendor in gpuwatchd/host/{folder} must be named {folder!r}")
    return vendor
