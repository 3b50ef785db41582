"""How a worker reports: one JSON object a line, after a random tag that stray output cannot know."""

from __future__ import annotations

import json
import os
from typing import Any


class Channel:
    """The worker's end of the pipe on which it sends messages to the daemon."""

    def __init__(self, descriptor: int, tag: str) -> None:
        self._descriptor = descriptor
        self._tag = tag

    def send(self, kind: str, **fields: Any) -> None:
        body = json.dumps({"kind": kind, **fields}, allow_nan=False)
        # The first newline ends whatever a wrapper script left unfinished on the same pipe.
        data = f"\n{self._tag} {body}\n".encode()
        while data:
            data = data[os.write(self._descriptor, data) :]


def message_in(line: bytes, tag: str) -> bytes | None:
    """The JSON in a line of a worker's standard output, or None if something else wrote the line."""
    prefix = f"{tag} {{".encode()
    return line[len(prefix) - 1 :] if line.startswith(prefix) else None
