"""What scrapes and `status` are served from: rendered when the state changes, and never waited for."""

import logging
import threading
import time
from collections import Counter

import msgspec

from gpuwatchd.daemon.http import Reply
from gpuwatchd.daemon.metrics import CONTENT_TYPE, MetricsRenderer
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.status import Status
from gpuwatchd.rounds.machine import Machine
from gpuwatchd.store.database import Store
from gpuwatchd.worker.cases import QUICK_PROBES

logger = logging.getLogger(__name__)

_LEVELS = {"notice": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}


class Publisher:
    def __init__(self, store: Store, notifier: Notifier) -> None:
        self._notifier = notifier
        self.reload_error: str | None = None
        self._store = store
        self._renderer = MetricsRenderer()
        self._mutex = threading.Lock()
        self._status: Status | None = None
        self._metrics = b""

    def publish(self, machine: Machine) -> None:
        with self._mutex:
            store_error = self._store.error
            refused = self.reload_error and f"The old configuration stays in force: {self.reload_error}"
            with machine.verdict(QUICK_PROBES) as verdict:
                status = verdict.status(time.time(), [note for note in (refused, store_error) if note])
                records, tallies, sample = (
                    verdict.records(),
                    list(verdict.ledger.tallies.values()),
                    verdict.sample,
                )
            flags = {"reload": self.reload_error is None, "store": store_error is None}
            self._metrics = self._renderer.render(status, records, tallies, sample, flags)
            _log_changes(self._status, status)
            self._status = status
            self._notifier.status(_one_line(status, self.reload_error))

    def metrics(self) -> Reply:
        return Reply(200, self._metrics, CONTENT_TYPE)

    def status(self) -> Reply:
        return Reply(200, msgspec.json.encode(self._status) + b"\n", "application/json")


def _one_line(status: Status, reload_error: str | None) -> str:
    counts = Counter(gpu.health for gpu in status.gpus)
    gpus = ", ".join(f"{count} {health}" for health, count in counts.items())
    parts = [f"{status.health.upper()} ({gpus or 'no GPU read yet'})"]
    if causes := dict.fromkeys(found.cause for found in status.findings if found.severity != "notice"):
        parts.append(", ".join(causes))
    if reload_error:
        parts.append(f"reload refused: {reload_error}")
    return "; ".join(parts)


def _fields(found: Finding) -> dict[str, object]:
    return {name: getattr(found, name) for name in ("gpu", "environment", "cause", "blame", "severity")}


def _log_changes(before: Status | None, after: Status) -> None:
    old = {each.key: each for each in before.findings} if before else {}
    for found in after.findings:
        earlier = old.pop(found.key, None)
        if earlier is None or earlier.severity != found.severity:
            place = " in ".join(filter(None, (found.gpu or "host", found.environment)))
            logger.log(
                _LEVELS[found.severity],
                "%s: %s (%s): %s",
                place,
                found.cause,
                found.blame,
                found.summary,
                extra=_fields(found),
            )
    for found in old.values():
        logger.info("%s: %s no longer holds", found.gpu or "host", found.cause, extra=_fields(found))
    health = {gpu.id: gpu.health for gpu in before.gpus} if before else {}
    for gpu in after.gpus:
        if health.get(gpu.id, "unknown") != gpu.health:
            logger.info("%s is %s", gpu.id, gpu.health, extra={"gpu": gpu.id, "health": gpu.health})
    for note in after.notes:
        if before is None or note not in before.notes:
            logger.info("%s", note)
