"""The latest state, prepared whenever it changes so that scrapes, the page and `status` never wait."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from gpuwatchd.config.serving import ServingSettings
from gpuwatchd.daemon.stale_status import stale_status
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.engine.round_runner import RoundRunner
from gpuwatchd.export.metrics.collector import MetricsCollector, health_family
from gpuwatchd.export.metrics.families import Family, exposition, family
from gpuwatchd.export.metrics.rocm_names import rocm_families
from gpuwatchd.export.metrics.scrapes import Format, Scrapes
from gpuwatchd.export.metrics.textfile import Textfile
from gpuwatchd.export.summary import summarize
from gpuwatchd.export.web.messages import Reply, Request
from gpuwatchd.export.web.page.document import status_page
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.records import Event, ProbeRecord
from gpuwatchd.model.status import Status
from gpuwatchd.model.summary import StatusSummary
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.history import EventFilter

logger = logging.getLogger(__name__)

_LEVELS = {"notice": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}
_RECENT_EVENTS = EventFilter(limit=20)


@dataclass
class _Published:
    """One published state. Few clients ask for its JSON, summary or page, so each is made on demand."""

    status: Status
    records: Sequence[ProbeRecord]
    events: Sequence[Event]
    families: Sequence[Family]
    scrapes: Scrapes
    page: tuple[str | None, Reply] | None = None
    json: Reply | None = None
    summary: StatusSummary | None = None

    def summarized(self) -> StatusSummary:
        self.summary = self.summary or summarize(self.status, self.records)
        return self.summary

    def gone_stale(self, stall: str) -> "_Published":
        status = stale_status(self.status, stall)
        health = health_family(status)
        families = [health if each.name == health.name else each for each in self.families]
        return _Published(status, self.records, self.events, families, Scrapes(families, ()))


class Publisher:
    """Keeps the latest state for clients, and passes each new one to the textfile, systemd and the log.

    `metrics`, `status`, `summary` and `page` take no lock. `publish` must have run once before them.
    """

    def __init__(self, store: Store, notifier: Notifier) -> None:
        self.reload_error: str | None = None
        self._store = store
        self._notifier = notifier
        self._settings = ServingSettings()
        self._textfile: Textfile | None = None
        self._collector = MetricsCollector()
        self._discovery_families: Sequence[Family] = ()
        # Why the node in Kubernetes could not be updated. Empty if it could, and None if it is not kept.
        self.kubernetes_error: str | None = None
        # The formats that scrapers have asked for. Each new state is rendered in them before it is served.
        self._formats: frozenset[Format] = frozenset()
        self._mutex = threading.Lock()
        # Held only to replace what is served, and never across anything that can block.
        self._serving = threading.Lock()
        self._stall: str | None = None
        # The latest state, and what is served of it. They differ during a stall.
        self._fresh: _Published | None = None
        self._published: _Published | None = None

    def configure(self, settings: ServingSettings) -> None:
        if settings.textfile != self._settings.textfile:
            self.close()
            self._textfile = Textfile(settings.textfile) if settings.textfile else None
        self._settings = settings

    def close(self) -> None:
        if self._textfile:
            self._textfile.close()

    def offer_discovery(self, families: Sequence[Family]) -> None:
        """Replace the counts of people's environments, from the next published state on."""
        self._discovery_families = families

    def publish(self, rounds: RoundRunner, probes: Sequence[str]) -> None:
        with self._mutex:
            store_error, textfile = self._store.error, self._textfile
            textfile_error, kubernetes_error = textfile.error if textfile else None, self.kubernetes_error
            refused = self.reload_error and f"The old configuration stays in force: {self.reload_error}"
            notes = [note for note in (refused, store_error, textfile_error, kubernetes_error) if note]
            with rounds.report(probes) as report:
                status = report.status(time.time(), notes)
                records, tallies, sample = (
                    report.records(),
                    list(report.state.tallies.values()),
                    report.sample,
                )
            flags = {"reload": self.reload_error is None, "store": store_error is None}
            families = self._collector.families(status, records, tallies, sample, flags)
            families += _optional_families(self._settings, status, textfile_error, kubernetes_error)
            families += self._discovery_families
            events, scrapes = self._recent_events(), Scrapes(families, self._formats)
            if textfile:
                # Rendered now, so that the families have it ready when the other lock is held.
                exposition(families)
            with self._serving:
                self._fresh = _Published(status, records, events, families, scrapes)
                self._serve(self._fresh)

    def note_stall(self, stall: str | None) -> None:
        """Serve no `healthy` for as long as there is a `stall`. This works even while `publish` is stuck."""
        if stall == self._stall:
            return
        with self._serving:
            self._stall = stall
            if stall:
                logger.error("%s; no GPU counts as healthy meanwhile", stall)
            else:
                logger.info("every loop is working again")
            if self._fresh:
                self._serve(self._fresh)

    def metrics(self, request: Request) -> Reply:
        wanted = Format.of(request)
        self._formats |= {wanted}
        names = {name.decode(errors="replace") for name in request.query_arguments.get("name[]", ())}
        return self._latest().scrapes.reply(wanted, names)

    def served_status(self) -> Status:
        return self._latest().status

    def status(self) -> Reply:
        published = self._latest()
        published.json = published.json or _json_reply(published.status)
        return published.json

    def summary(self) -> Reply:
        return _json_reply(self._latest().summarized())

    def page(self, problem: str | None) -> Reply:
        published = self._latest()
        if published.page is None or published.page[0] != problem:
            published.page = (problem, status_page(published.summarized(), published.events, problem))
        return published.page[1]

    def _serve(self, fresh: _Published) -> None:
        before = self._published
        self._published = published = fresh.gone_stale(self._stall) if self._stall else fresh
        if textfile := self._textfile:
            textfile.offer(exposition(published.families))
        self._notifier.status(_one_line(published.status, self.reload_error))
        _log_changes(before.status if before else None, published.status)

    def _latest(self) -> _Published:
        assert self._published is not None
        return self._published

    def _recent_events(self) -> Sequence[Event]:
        try:
            return self._store.events(_RECENT_EVENTS)
        except UsageError:
            # A failing database must not keep the GPUs' health from being published.
            return self._published.events if self._published else ()


def _json_reply(document: object) -> Reply:
    return Reply(200, msgspec.json.encode(document) + b"\n", "application/json")


def _optional_families(
    settings: ServingSettings, status: Status, textfile_error: str | None, kubernetes_error: str | None
) -> Iterator[Family]:
    if settings.textfile:
        meaning = "0 if the last write of the file for node_exporter failed."
        yield family("textfile_success", meaning, [], [([], textfile_error is None)])
    if kubernetes_error is not None:
        meaning = "0 if the last update of the node in Kubernetes failed."
        yield family("kubernetes_success", meaning, [], [([], not kubernetes_error)])
    if settings.amd_rocm_names != "off":
        yield from rocm_families(status, settings.amd_rocm_names)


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
