"""Asks the running daemon, which may be another version, whether it is paused."""

from pathlib import Path

import msgspec

from gpuwatchd.machines.folders import StateFolder
from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.status_socket import fetch_status


class _Holds(msgspec.Struct):
    """The one field of the daemon's status that an install reads, and so that all versions must share."""

    holds: list[object]


def is_paused(folder: Path) -> bool:
    own = StateFolder(top=folder, purpose="ask").path
    try:
        return bool(msgspec.json.decode(fetch_status(own), type=_Holds).holds)
    except (UsageError, msgspec.DecodeError):
        return False
