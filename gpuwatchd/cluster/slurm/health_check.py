"""Slurm's health check: drains or resumes the node according to the running daemon's verdict."""

import time

import msgspec

from gpuwatchd.cluster.slurm.draining import Decision, decide
from gpuwatchd.cluster.slurm.node import Controller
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


def check_health(status: HostStatus, controller: Controller, *, resume: bool, dry_run: bool) -> Decision:
    # Every node runs this at the same moment, so do not query the controller when no action can follow.
    if status.health == "unknown" or (status.health != "failed" and not resume):
        return Decision("none", f"the verdict is {status.health}")
    decision = decide(status, controller.show())
    if decision.action == "drain" and not dry_run:
        controller.drain(decision.reason)
    elif decision.action == "resume" and not dry_run:
        controller.undrain()
    return decision
