"""What torch was built for, and how many GPUs its runtime finds."""

from __future__ import annotations

import warnings
from typing import Any

from .libraries import find_libcuda, rocm_libraries


def built_architectures() -> list[str]:
    import torch

    # Not get_arch_list(), which in most releases starts the runtime first and so wakes every GPU.
    flags: str = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    return flags.replace(";", " ").split()


def describe_build() -> dict[str, Any]:
    import torch

    return {
        "architectures": built_architectures(),
        "rocm_release": getattr(torch.version, "rocm", None),
        "rocm_libraries": rocm_libraries(),
        "libcuda": find_libcuda(),
    }


def count_devices(device_type: str) -> dict[str, Any]:
    import torch

    module = getattr(torch, device_type)
    # device_count() may ask NVML or AMD SMI, which see GPUs that the runtime cannot use.
    count = getattr(torch._C, f"_{device_type}_getDeviceCount", module.device_count)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            devices, errors = count(), []
        except RuntimeError as error:
            devices, errors = 0, [str(error)]
    complaints = errors + [str(warning.message) for warning in caught]
    return {
        "devices": devices,
        "complaints": [text[:500] for text in complaints[:3]],
        # The public call is harmless now, and stands in should torch drop the private one.
        "architectures": getattr(module, "get_arch_list", list)() if devices else [],
        "libcuda": find_libcuda(),
    }
