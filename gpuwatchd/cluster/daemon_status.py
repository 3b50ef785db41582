"""The running daemon's verdict, for a scheduler to act on."""

import time

import msgspec

from gpuwatchd.config.loader import Configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.status import HostStatus
from gpuwatchd.state.storage.summary_socket import fetch_summary

_STALE_AFTER_INTERVALS = 3
_STALE_MARGIN_SECONDS = 120


def daemon_status(configuration: Configuration) -> HostStatus:
    try:
        status = msgspec.json.decode(fetch_summary(configuration.state_dir), type=HostStatus)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"cannot read the daemon's answer ({error}); restart it if gpuwatchd was upgraded"
        ) from None
    age = time.time() - status.time
    if age > _STALE_AFTER_INTERVALS * configuration.settings.telemetry.interval + _STALE_MARGIN_SECONDS:
        raise UsageError(f"the daemon's verdict is {age:.0f}s old; restart it")
    return status
