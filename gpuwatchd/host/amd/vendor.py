"""AMD, as generic code knows it."""

import re
from typing import TYPE_CHECKING

from gpuwatchd.host.amd import PCI_ID
from gpuwatchd.host.attributes import list_folder, parse_int, read_label
from gpuwatchd.host.paths import SHORT_FILE_BYTES, host_link_target, read_host_text
from gpuwatchd.host.vendors import DeviceNodes, GpuVendor, Supplement, TorchBackend, Visibility
from gpuwatchd.model.gpu import Gpu

if TYPE_CHECKING:
    from gpuwatchd.config.telemetry import TelemetrySettings
    from gpuwatchd.host.protocol import Source

# Ryzen graphics, from Carrizo to Strix Halo. The device ids serve when no driver is there to name the chip.
_INTEGRATED_ARCHES = re.compile(r"gfx(801|810|90[29c]|103[3567]|1103|115[0-3])")
_INTEGRATED_DEVICE_IDS = frozenset(
    (0x1114, 0x13C0, 0x1506, 0x150E, 0x1586, 0x15BF, 0x15C8, 0x15D8, 0x15DD, 0x15E7, 0x1636)
) | frozenset((0x1638, 0x163F, 0x164C, 0x164D, 0x164E, 0x1681, 0x1900, 0x1901, 0x9874, 0x98E4))


class Amd(GpuVendor):
    """AMD's GPUs, under the amdgpu driver and ROCm."""

    name = "amd"
    pci_id = PCI_ID
    driver = "amdgpu"
    nodes = DeviceNodes(
        patterns=("/dev/kfd", r"/dev/dri/renderD\d+"),
        shared=("/dev/kfd",),
        gpu_sign="/dev/kfd",
        permission_advice="Run `sudo chgrp render {paths} && sudo chmod 660 {paths}` and have users join the "
        'group render; the udev rule `KERNEL=="kfd|renderD*", GROUP="render", MODE="0660"` makes that last.',
    )
    visibility = Visibility(
        variable="ROCR_VISIBLE_DEVICES",
        further_variables=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        container_options="`--device=/dev/kfd --device=/dev/dri` (Docker, Podman) or `--rocm` (Apptainer)",
        advice="Run `rocminfo` in the environment to see which GPUs ROCm accepts; an old ROCm skips new "
        "cards.",
    )
    torch = TorchBackend(name="ROCm", version_attribute="hip", device_type="cuda", uuid_is_ascii=True)
    variable_prefixes = ("HIP_", "HSA_", "ROC", "MIOPEN_")
    package_prefixes = ("rocm", "_rocm")

    def open_source(self, sysroot: str) -> "Source":
        from gpuwatchd.host.amd.source import AmdSource

        return AmdSource(sysroot)

    def supplement(self, settings: "TelemetrySettings") -> Supplement | None:
        from gpuwatchd.host.amd.supplement import SmiSupplement

        return SmiSupplement(float(settings.timeout)) if settings.pyrsmi else None

    def pinning_variables(self, selectors: str | None, count: int) -> dict[str, str | None]:
        ordinals = ",".join(map(str, range(count)))
        # ROCr filters first and HIP then indexes what is left. torch 2.4 and 2.5 read only HIP's variable.
        return {
            "ROCR_VISIBLE_DEVICES": selectors,
            "HIP_VISIBLE_DEVICES": ordinals,
            "CUDA_VISIBLE_DEVICES": ordinals,
            "GPU_DEVICE_ORDINAL": None,
            # A GPU core dump is as large as the card's memory in use.
            "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",
        }

    def is_integrated(self, gpu: Gpu) -> bool:
        return gpu.pci_device_id in _INTEGRATED_DEVICE_IDS or bool(
            _INTEGRATED_ARCHES.fullmatch(gpu.arch or "")
        )

    def firmware_versions(self, sysroot: str, address: str) -> dict[str, str]:
        folder = f"{sysroot}/sys/bus/pci/devices/{address}/fw_version"
        listed = {
            name.removesuffix("_fw_version"): read_label(f"{folder}/{name}") for name in list_folder(folder)
        }
        # amdgpu lists every block that any of its cards has, with zero for those that this one lacks.
        return {block: version for block, version in listed.items() if version and parse_int(version, 16)}

    def installed_releases(self, sysroot: str) -> dict[str, str | None]:
        version = read_host_text(sysroot, "/opt/rocm/.info/version", SHORT_FILE_BYTES).partition("\n")[0]
        return {"rocm": version or host_link_target(sysroot, "/opt/rocm")}


VENDOR = Amd()
