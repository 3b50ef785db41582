"""The device under test: opening it, timing work on it, and how precise it may be expected to be."""

from __future__ import annotations

import gc
import time
from typing import Any, Callable, Sequence, TypeVar

import torch

from .errors import DeviceError, UnsupportedError
from .facts import build_vendor
from .identity import confirm_identity

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_EPS = {"fp32": 2.0**-23, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_BUILDS = {"cpu": "CPU-only", "amd": "ROCm", "nvidia": "CUDA"}
_FIRST_CAPABILITY_WITH_BF16 = 8
_FIRST_RDNA = 10
# Far above what a few hundred additions lose in fp32, and far below the gap between two integers.
_RDNA_RESIDUE = 2.0**-6

T = TypeVar("T")


class Device:
    """The CPU, or with `properties` the first visible GPU. `addresses` are those of all that are visible."""

    def __init__(
        self,
        vendor: str = "cpu",
        properties: Any = None,
        confirmed: bool = True,
        addresses: Sequence[str] = (),
    ) -> None:
        self.is_gpu = vendor != "cpu"
        self.handle = torch.device("cuda:0" if self.is_gpu else "cpu")
        # The sum of all timed spans.
        self.busy_seconds = 0.0
        self.is_timing = False
        self.addresses = list(addresses)
        self._vendor = vendor
        self._properties = properties
        self._confirmed = confirmed
        self._fp32_products_as: str | None = None

    @property
    def arch(self) -> str | None:
        if self._vendor == "nvidia":
            return f"sm_{self._properties.major}{self._properties.minor}"
        return getattr(self._properties, "gcnArchName", "").partition(":")[0] or None

    def describe(self) -> dict[str, Any]:
        name = self._properties.name if self.is_gpu else "cpu"
        return {"name": name, "arch": self.arch, "identity_confirmed": self._confirmed}

    def require(self, dtype: str) -> None:
        # Not is_bf16_supported(), which counts emulation.
        old_nvidia = self._vendor == "nvidia" and self._properties.major < _FIRST_CAPABILITY_WITH_BF16
        if dtype == "bf16" and old_nvidia:
            raise UnsupportedError(f"{self.arch} has no bf16 arithmetic")

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the device, so that no kernel can alter the inputs of the reference."""
        return tensor.to(self.handle, copy=True)

    def timed(self, work: Callable[[], T], places: Sequence[torch.device] = ()) -> tuple[T, float]:
        """`places` are the devices that take part, if others do beside this one."""
        self.synchronize(places)
        start = time.perf_counter()
        self.is_timing = True
        try:
            value = work()
        finally:
            self.is_timing = False
        self.synchronize(places)
        seconds = time.perf_counter() - start
        self.busy_seconds += seconds
        return value, seconds

    def synchronize(self, places: Sequence[torch.device] = ()) -> None:
        for place in places or [self.handle]:
            if place.type == "cuda":
                torch.cuda.synchronize(place)

    def reset_peak_memory(self) -> None:
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats(0)

    def peak_memory_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(0) if self.is_gpu else None

    def release_memory(self) -> None:
        """Hand torch's cached blocks back to the driver, so that one case's do not add to the next one's."""
        if self.is_gpu:
            # A model's modules refer to each other.
            gc.collect()
            torch.cuda.empty_cache()

    def poison(self, shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> None:
        """Leave NaN in the allocator's next blocks, to expose output that is never written."""
        blocks = [torch.full(shape, float("nan"), dtype=dtype, device=self.handle) for _ in range(count)]
        del blocks

    def eps(self, dtype: str, *, gradient: bool = False) -> float:
        """The relative precision to expect from matrix products in `dtype`."""
        if dtype == "fp32":
            if self._fp32_products_as is None:
                self._fp32_products_as = self._canary()
            return _EPS[self._fp32_products_as]
        # MI200 flushes fp16 denormals, so torch computes its backward products in bf16.
        if dtype == "fp16" and gradient and self.arch == "gfx90a":
            return _EPS["bf16"]
        return _EPS[dtype]

    def without_residue(self, product: torch.Tensor) -> torch.Tensor:
        """A product of small integers as exact arithmetic gives it, if the device is sound.

        RDNA's half-precision dot products lose a last fp32 bit on negative terms, so that zero comes out as
        -1e-7. Only what lies that close to an integer is moved onto it.
        """
        if self._vendor == "amd" and self._properties.major >= _FIRST_RDNA and product.element_size() == 2:
            values = product.float()
            # Adding zero turns -0.0 into 0.0.
            nearest = values.round() + 0.0
            product.copy_(torch.where((values - nearest).abs() <= _RDNA_RESIDUE, nearest, values))
        return product

    def still_works(self) -> bool:
        try:
            return torch.ones(4, device=self.handle).sum().item() == 4
        except Exception:
            return False

    def _canary(self) -> str:
        """Find which low bits an fp32 product keeps: a variable can force TF32 without torch knowing."""
        size = 256
        operand = torch.full((size, size), 1 + 2.0**-9 + 2.0**-13, device=self.handle)
        kept = (operand @ self.put(torch.eye(size))).cpu().median().item()
        # Any other value is a fault, which must not loosen a bound.
        return {1 + 2.0**-9: "tf32", 1.0: "bf16"}.get(kept, "fp32")


def open_device(target: dict[str, Any]) -> Device:
    vendor = target["vendor"]
    if vendor == "cpu":
        return Device()
    if build_vendor() != vendor:
        build, needed = _BUILDS[build_vendor()], _BUILDS[vendor]
        message = f"torch {torch.__version__} is a {build} build, and this GPU needs a {needed} build"
        raise DeviceError("wrong_torch_build", message)
    # is_available() would swallow the error that says what is wrong.
    torch.cuda.init()
    count = _runtime_device_count()
    targets = [target, *target.get("peers", ())]
    if count != len(targets):
        pinned = f"{len(targets)} GPUs" if len(targets) > 1 else "one GPU"
        raise DeviceError("no_visible_device", f"the worker was pinned to {pinned}, but torch sees {count}")
    properties = [torch.cuda.get_device_properties(index) for index in range(count)]
    confirmed = [confirm_identity(*pair) for pair in zip(properties, targets)]
    return Device(vendor, properties[0], all(confirmed), [each["pci_address"] for each in targets])


def _runtime_device_count() -> int:
    count: int = getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)()
    if torch.cuda.device_count() != count:
        # torch 1.13 misreads a UUID in the mask and would refuse device 0.
        torch.cuda.device_count = lambda: count
    return count
