"""A worker's messages, checked: it runs other people's code, which may be broken."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.model.environment import OpenedDevice, Software
from gpuwatchd.model.results import Mismatch

# JSON sets no bound, and what is stored or exported must fit a database's integer and a float.
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Flops = Annotated[float, Meta(ge=0, le=1e24)]


class Message(Struct, frozen=True, kw_only=True, tag_field="kind"):
    pass


class Forked(Message, frozen=True, tag="forked"):
    pid: _Count


class NoTorch(Message, frozen=True, tag="no_torch"):
    pass


class Facts(Message, frozen=True, tag="facts"):
    facts: Software


class Inspected(Message, frozen=True, tag="inspected"):
    facts: dict[str, Any]


class Ready(Message, frozen=True, tag="ready"):
    device: OpenedDevice


class Failed(Message, frozen=True, tag="failed"):
    """Importing torch or opening the device raised."""

    message: str
    traceback: str
    cause: Literal["wrong_torch_build", "no_visible_device"] | None = None


class Started(Message, frozen=True, tag="start"):
    case: str


class Finished(Message, frozen=True, tag="result"):
    case: str
    outcome: Literal["pass", "wrong_result", "error", "crash", "skipped"]
    message: str | None = None
    traceback: str = ""
    # What a failed process of the case's own printed: a site's script, or a rank.
    output: str | None = None
    seconds: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    peak_memory_bytes: _Count | None = None
    peak_footprint_bytes: _Count | None = None
    device_seconds: float | None = None
    compile_seconds: float | None = None
    flops_executed: _Flops | None = None
    flops_verified: _Flops | None = None
    calls: _Count | None = None
    wrong_calls: _Count | None = None
    deterministic: bool | None = None
    uniform: bool | None = None
    precision: Literal["fp32", "fp16", "bf16", "tf32", "fp64", "int8", "fp8"] | None = None
    revision: _Count = 1
    tensor: str | None = None
    error: float | None = None
    error_bound: float | None = None
    error_ratio: float | None = None
    mismatch: Mismatch | None = None
    shape: dict[str, _Count] = {}
    backend: str | None = None


class Done(Message, frozen=True, tag="done"):
    pass


class Exited(Message, frozen=True, tag="exit"):
    # Negative for a signal.
    status: int


_DECODER = msgspec.json.Decoder(
    Forked | NoTorch | Facts | Inspected | Ready | Failed | Started | Finished | Done | Exited
)
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f][0-9a-f]{2}))")


def decode(body: bytes) -> Message | None:
    # A path or variable that is not UTF-8 reaches JSON as a lone surrogate, which must not cost the message.
    body = _ESCAPE.sub(lambda escape: b"?" if escape["lone"] else escape[0], body)
    try:
        message: Message = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if isinstance(message, Facts) and message.facts.vendor not in ("cpu", *(v.name for v in all_vendors())):
        return None
    return message
