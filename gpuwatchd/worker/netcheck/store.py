"""torch.distributed's key-value store, offered to a `netcheck` command whose own Python has no torch."""

from __future__ import annotations

import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed

from ..protocol import Channel


def connect(address: dict[str, Any], *, serve: bool = False) -> Any:
    if not torch.distributed.is_available():
        raise RuntimeError("this torch was built without torch.distributed")
    distributed: Any = torch.distributed
    timeout = timedelta(seconds=address["timeout"])
    store = distributed.TCPStore(
        address["host"], address["port"], is_master=serve, timeout=timeout, wait_for_workers=False
    )
    return distributed.PrefixStore(address["prefix"], store)


def relay(request: dict[str, Any], channel: Channel) -> None:
    """Answer each order: store the values under `put`, and return those of the keys in `get` that exist."""
    channel.send("ready")
    store = connect(request["store"], serve=request["serve"])
    channel.send("answer", values={})
    with os.fdopen(request["orders"], "rb") as orders:
        for order in map(json.loads, orders):
            for key, value in order["put"].items():
                store.set(key, value)
                store.add(f"{key} is set", 1)
            # `get` waits for a missing key, and old releases have no `check`.
            present = [key for key in order["get"] if store.add(f"{key} is set", 0)]
            channel.send("answer", values={key: store.get(key).decode(errors="replace") for key in present})
