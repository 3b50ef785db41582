"""A worker's life: import torch, open the device, run the cases, report each step."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import re
import sys
import traceback
from typing import TYPE_CHECKING, Any, Callable

from .cases import REVISION, Case, is_quick
from .errors import ChildError, DeviceError, UnsupportedError
from .protocol import Channel
from .scratch import remove_scratch

if TYPE_CHECKING:
    from .device import Device
    from .measurement import Measurement
    from .tracing import Tracer

# A probe's `run`.
Run = Callable[[Case, "Device", int], "Measurement"]

_MAX_TRACEBACK_CHARACTERS = 8000
_NO_KERNEL_FOR_DTYPE = re.compile(r"not implemented for '(Half|BFloat16)'")


def serve(request: dict[str, Any], channel: Channel) -> None:
    try:
        device = _start(request, channel)
    except Exception as error:
        cause = error.cause if isinstance(error, DeviceError) else None
        channel.send("failed", cause=cause, **_describe(error))
        return
    if device is not None and request["task"] == "burn":
        from .burn.load import Load

        Load(request, device, channel).run()
    elif device is not None:
        for fields in request["cases"]:
            case = Case(**fields)
            channel.send("start", case=case.key)
            result = run_case(case, device, request["seed"])
            channel.send("result", case=case.key, **result)
            # A GPU fault poisons its process. The daemon sends the remaining cases to a fresh one.
            if result["outcome"] == "error" and not device.still_works():
                break
    remove_scratch()
    channel.send("done")


def _start(request: dict[str, Any], channel: Channel) -> Device | None:
    if importlib.util.find_spec("torch") is None:
        channel.send("no_torch")
        return None
    if request["task"] == "locate":
        return None
    if request["task"] in ("store", "pair"):
        from .netcheck import pair, store

        (store.relay if request["task"] == "store" else pair.run)(request, channel)
        return None
    from .device import open_device
    from .facts import software_facts

    channel.send("facts", facts=software_facts(request["vendors"]))
    if request["options"] is not None:
        from .stack import inspect

        channel.send("inspected", facts=inspect(request["options"], request["vendors"]))
    if request["task"] == "inspect":
        return None
    device = open_device(request["target"], request["vendors"])
    if device.is_gpu:
        # Creates the context, so that the daemon knows when the driver starts to list this process.
        device.still_works()
    channel.send("ready", device=device.describe())
    return device


def run_case(case: Case, device: Device, seed: int, run: Run | None = None) -> dict[str, Any]:
    """Run one case, by `run` in place of its probe's, and return the fields of its result."""
    busy_before = device.busy_seconds
    tracer = None
    try:
        tracer = _tracer(case, device)
        result = _measure(case, device, seed, tracer, run)
        result["device_seconds"] = device.busy_seconds - busy_before - result.get("compile_seconds", 0)
    except UnsupportedError as error:
        result = {"outcome": "skipped", "message": str(error)}
    except ChildError as error:
        result = {"outcome": error.outcome, "message": str(error), "output": error.output}
    except Exception as error:
        if _NO_KERNEL_FOR_DTYPE.search(str(error)):
            result = {"outcome": "skipped", "message": f"this torch lacks a {case.dtype} kernel: {error}"}
        else:
            result = {"outcome": "error", **_describe(error)}
    if tracer:
        conclusion = tracer.conclusion(result["outcome"])
        print(conclusion, file=sys.stderr, flush=True)
        # A result keeps only the last lines, and the traceback comes after the output.
        if "traceback" in result:
            result["traceback"] += f"{conclusion}\n"
    return result


def _tracer(case: Case, device: Device) -> Tracer | None:
    if not case.options.get("trace"):
        return None
    from .tracing import Tracer

    return Tracer(device)


def _measure(case: Case, device: Device, seed: int, tracer: Tracer | None, run: Run | None) -> dict[str, Any]:
    from .capacity import footprint_bytes
    from .switches import preferred_blas

    device.require(case.dtype)
    measure: Run = run or importlib.import_module(f".probes.{case.module}", __package__).run
    if is_quick(case):
        device.release_cache()
    else:
        device.release_memory()
    device.reset_peak_memory()
    with preferred_blas(case.options.get("blas"), device), tracer or contextlib.nullcontext():
        result: dict[str, Any] = measure(case, device, seed).report()
    memory = {
        "peak_memory_bytes": device.peak_memory_bytes() or None,
        "peak_footprint_bytes": footprint_bytes(device),
    }
    return {**result, **memory, **({"revision": REVISION} if is_quick(case) else {})}


def _describe(error: Exception) -> dict[str, str]:
    # A first line that ends in a colon, as the compiler's does, only announces the second.
    first_line = re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]
    trace = traceback.format_exc().encode(errors="replace").decode()
    return {
        "message": f"{type(error).__name__}: {first_line[:500]}".encode(errors="replace").decode(),
        "traceback": trace[-_MAX_TRACEBACK_CHARACTERS:],
    }
