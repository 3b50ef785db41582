"""What an install asks of the version that is running."""

from pathlib import Path

import msgspec

from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.status_socket import fetch_status


class _Holds(msgspec.Struct):
    """All that must be the same in its status."""

    holds: list[object]


def is_paused(folder: Path) -> bool:
    try:
        return bool(msgspec.json.decode(fetch_status(folder), type=_Holds).holds)
    except (UsageError, msgspec.DecodeError):
        return False
