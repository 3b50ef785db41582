"""NVML's Xid events, which serve where the kernel's log is closed to us."""

import contextlib
import ctypes
import threading
from collections import deque
from typing import Any

from gpuwatchd.host.nvidia.device import Device
from gpuwatchd.host.nvidia.library import Nvml, NvmlError
from gpuwatchd.model.telemetry import XidEvent

_XID_EVENTS = 0x8
_MOST_PER_SAMPLE = 256


class XidListener:
    """Subscribes to each GPU's Xid events, and queues them for the next sample."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._lock = threading.Lock()
        self._event_set: Any = None
        # The GPU's id by its handle's address.
        self._watched: dict[int | None, str] = {}
        self._events: deque[XidEvent] = deque(maxlen=_MOST_PER_SAMPLE)

    def watch(self, device: Device, gpu_id: str) -> None:
        key = _address(device.handle)
        if key in self._watched:
            return
        self._watched[key] = gpu_id
        with contextlib.suppress(NvmlError):
            with self._lock:
                self._event_set = self._event_set or self._nvml.call("EventSetCreate")
            self._nvml.call("DeviceRegisterEvents", device.handle, _XID_EVENTS, self._event_set)

    def collect(self) -> None:
        # An empty queue is an error too: a timeout.
        with contextlib.suppress(NvmlError):
            for _ in range(_MOST_PER_SAMPLE if self._event_set else 0):
                event = self._nvml.call("EventSetWait_v2", self._event_set, 0)
                gpu_id = self._watched.get(_address(event.device))
                if gpu_id and event.eventType & _XID_EVENTS:
                    self._events.append(XidEvent(gpu=gpu_id, code=event.eventData))

    def take(self) -> list[XidEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def forget(self) -> None:
        """Handles and the event set end with the NVML session."""
        event_set, self._event_set, self._watched = self._event_set, None, {}
        if event_set:
            with contextlib.suppress(NvmlError):
                self._nvml.call("EventSetFree", event_set)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
