"""Statuses made by hand, for the code that acts on a verdict."""

from gpuwatchd.model.records import Condition
from gpuwatchd.model.status import GpuStatus, Status

A, B = "0000:1a:00.0", "0000:1b:00.0"
DRAINED_AT = 1000


def gpu(address, **details):
    known = {"vendor": "nvidia", "name": "A100", "health": "healthy", "last_probed": DRAINED_AT + 60}
    return GpuStatus(id=address, **(known | details))


def found(cause, place, severity="critical", blame="hardware", source="kernel", pinned=False):
    words = {"summary": "$(reboot)\n", "advice": "", "since": 0, "last_seen": 0, "cleared_by": ()}
    return Condition(
        cause=cause, gpu=place, severity=severity, blame=blame, source=source, pinned=pinned, **words
    )


def status(health, *findings, gpus=None, holds=()):
    empty = dict.fromkeys(("notes", "unmanaged", "environments", "silences", "results"), ())
    gpus = (gpu(A), gpu(B)) if gpus is None else gpus
    head = {"version": "1", "host": "n1", "time": 2000, "basis": "probes"}
    return Status(health=health, findings=findings, gpus=gpus, holds=holds, **head, **empty)
