"""NVIDIA, as generic code knows it."""

import re
from typing import TYPE_CHECKING

from gpuwatchd.host.attributes import label
from gpuwatchd.host.nvidia import kernel_module
from gpuwatchd.host.paths import SHORT_FILE_BYTES, read_host_text
from gpuwatchd.host.vendors import DeviceNodes, GpuVendor, TorchBackend, Visibility
from gpuwatchd.model.gpu import Gpu

if TYPE_CHECKING:
    from gpuwatchd.host.protocol import Source

_CARD_NODE = r"/dev/nvidia\d+"
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm")


class Nvidia(GpuVendor):
    """NVIDIA's GPUs, under the nvidia driver and CUDA."""

    name = "nvidia"
    pci_id = 0x10DE
    driver = "nvidia"
    nodes = DeviceNodes(
        patterns=(_CARD_NODE, *_SHARED_NODES),
        shared=_SHARED_NODES,
        gpu_sign=_CARD_NODE,
        per_card=_CARD_NODE,
        made_on_first_use=True,
        permission_advice="Run `sudo chmod 666 {paths}`; `options nvidia NVreg_DeviceFileMode=0666` in "
        "/etc/modprobe.d makes that last.",
    )
    visibility = Visibility(
        variable="CUDA_VISIBLE_DEVICES",
        container_variable="NVIDIA_VISIBLE_DEVICES",
        container_options="`--gpus=all` (Docker, with the NVIDIA Container Toolkit) or `--nv` (Apptainer)",
        advice="Compare `nvidia-smi -L` in the environment and on the host. If /dev/nvidia-uvm is absent, "
        "run `sudo nvidia-modprobe -u -c 0`.",
        partition_advice="That is how MIG works: select one instance for each job with "
        "CUDA_VISIBLE_DEVICES=MIG-<uuid>.",
    )
    torch = TorchBackend(name="CUDA", version_attribute="cuda", device_type="cuda")
    variable_prefixes = ("CUDA_", "NVIDIA_")
    package_prefixes = ("nvidia", "cuda")
    # Debian installs nvidia-current.ko and the like, and loads it under the name nvidia.
    module_suffix = r"(?:-current|-tesla(?:-\d+)?)?(?:-open)?"
    # MIG mode turns NVLink off.
    partitioning_disables_links = True

    def open_source(self, sysroot: str) -> "Source":
        from gpuwatchd.host.nvidia.source import NvidiaSource

        return NvidiaSource(sysroot)

    def nodes_of(self, gpu: Gpu) -> list[str]:
        return list(_SHARED_NODES)

    def gres_file(self, sysroot: str, gpu: Gpu) -> str | None:
        minor = kernel_module.card_information(sysroot, gpu.id).get("Device Minor")
        return f"nvidia{minor}" if minor else None

    def create_device_nodes(self, sysroot: str, tool_path: str) -> list[str]:
        from gpuwatchd.host.nvidia.device_nodes import create_nodes

        return create_nodes(sysroot, tool_path)

    def module_version(self, sysroot: str) -> str | None:
        return kernel_module.module_version(sysroot)

    def firmware_versions(self, sysroot: str, address: str) -> dict[str, str]:
        gsp = label(kernel_module.card_information(sysroot, address).get("GPU Firmware"))
        return {"gsp": gsp} if gsp and gsp != "N/A" else {}

    def installed_releases(self, sysroot: str) -> dict[str, str | None]:
        text = read_host_text(sysroot, "/usr/local/cuda/version.json", SHORT_FILE_BYTES)
        toolkit = re.search(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"([^"]+)', text)
        return {"cuda_toolkit": toolkit[1] if toolkit else None}


VENDOR = Nvidia()
