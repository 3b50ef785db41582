"""Asking NVML about one GPU or MIG instance."""

import ctypes
import time
from typing import Any

from gpuwatchd.host.attributes import label, measured
from gpuwatchd.host.nvidia import library
from gpuwatchd.host.nvidia.library import Nvml, NvmlError

# These speak of the GPU or the driver, not of the one question.
_FATAL = (library.GPU_IS_LOST, library.RESET_REQUIRED, library.DRIVER_NOT_LOADED, library.VERSION_MISMATCH)
# The member of a field's value to read, by the field's type.
_FIELD_MEMBERS = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal"}


class Device:
    """An NVML handle to a GPU or MIG instance, with getters that give None for what is unsupported."""

    def __init__(self, nvml: Nvml, handle: Any) -> None:
        self.nvml = nvml
        self.handle = handle
        self._stop_at = float("inf")

    def stop_asking_at(self, moment: float) -> None:
        """Later questions get no answer, so a slow driver yields fewer readings and is not called hung."""
        self._stop_at = moment

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._stop_at

    def require(self, name: str, *arguments: object) -> Any:
        return self.nvml.call(f"DeviceGet{name}", self.handle, *arguments)

    def get(self, names: str, *arguments: object) -> Any:
        """The answer to the first of `names`, separated by `|`, that this driver has one for; or None."""
        for name in names.split("|"):
            if self.out_of_time:
                break
            try:
                return self.require(name, *arguments)
            except NvmlError as error:
                if error.code in _FATAL:
                    raise
        return None

    def lacks(self, name: str, *arguments: object) -> bool:
        """Whether this GPU never answers the question, unlike one that merely failed to just now."""
        try:
            if not self.out_of_time:
                self.require(name, *arguments)
        except NvmlError as error:
            return error.code in (library.NOT_SUPPORTED, library.INVALID_ARGUMENT)
        return False

    def count(self, names: str, *arguments: object) -> int | None:
        return measured(self.get(names, *arguments))

    def text(self, name: str) -> str | None:
        return label(self.get(name))

    def fields(self, *numbers: int) -> dict[int, int | None]:
        return {number: measured(value) for number, value in self._fields(numbers).items()}

    def signed_fields(self, *numbers: int) -> dict[int, int]:
        """For 32-bit values that may be negative, whichever type the driver labels them with."""
        return {number: ctypes.c_int32(value).value for number, value in self._fields(numbers).items()}

    def _fields(self, numbers: tuple[int, ...]) -> dict[int, int]:
        return {
            field.fieldId: getattr(field.value, _FIELD_MEMBERS[field.valueType])
            for field in self.get("FieldValues", numbers) or ()
            if field.nvmlReturn == 0 and field.valueType in _FIELD_MEMBERS
        }

    def in_mig_mode(self) -> bool:
        return bool((self.get("MigMode") or [0])[0])

    def mig_instances(self) -> list["Device"]:
        slots = range(min(self.count("MaxMigDeviceCount") or 0, 64))
        handles = (self.get("MigDeviceHandleByIndex", slot) for slot in slots)
        return [Device(self.nvml, handle) for handle in handles if handle is not None]
