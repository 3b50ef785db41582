"""Whether the daemon's own loops still work, and so whether its verdict can be trusted."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.process.heartbeat import HEARTBEATS, Heartbeats

_MARGIN_SECONDS = 60
# The failures in a row after which a loop counts as stopped. Either takes a minute or two by default.
_FAILURES_ALLOWED = {"probe": 2, "watch": 120}


class Liveness:
    """Follows the loops of one service. Any thread may call it, and it takes no lock."""

    def __init__(
        self,
        telemetry: TelemetrySettings,
        heartbeats: Heartbeats = HEARTBEATS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._heartbeats = heartbeats
        self._clock = clock
        # The longest that one reading of the host can take, with every driver call timing out.
        self._watch_limit = 6 * telemetry.timeout + _MARGIN_SECONDS
        # Between two workers, a round may queue behind one such reading and then take its own.
        self._probe_limit = 2 * self._watch_limit
        self._publish_limit = telemetry.interval + _MARGIN_SECONDS
        self._watched = self._published = clock()
        self._probing_since: float | None = None
        self._failures: Counter[str] = Counter()
        # Threads of earlier services that did not end when told to, and when that was.
        self._leftovers: list[tuple[threading.Thread, float]] = []

    def note_watched(self) -> None:
        self._watched = self._clock()

    def note_published(self) -> None:
        self._published = self._clock()

    def note_outcome(self, loop: str, *, failed: bool) -> None:
        self._failures[loop] = self._failures[loop] + 1 if failed else 0

    def note_leftovers(self, earlier: "Liveness", threads: Iterable[threading.Thread]) -> None:
        """Follow the threads that an earlier service left behind, since one may keep a GPU's lease."""
        every = [*earlier._leftovers, *((thread, self._clock()) for thread in threads)]
        self._leftovers = [(thread, since) for thread, since in every if thread.is_alive()]

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Expect heartbeats meanwhile. An idle probe loop gives none."""
        self._probing_since = self._clock()
        try:
            yield
        finally:
            self._probing_since = None

    def is_failing(self, loop: str) -> bool:
        return self._failures[loop] > 0

    def seconds_since_watched(self) -> float:
        return self._clock() - self._watched

    @property
    def watch_has_stalled(self) -> bool:
        """A hung driver, a stuck GPU or a full disk does not stall the loop that reads the host."""
        return self.seconds_since_watched() > self._watch_limit

    def stall(self) -> str | None:
        """Why no GPU can be called healthy any more, if that is so."""
        if self.watch_has_stalled:
            return "the loop that reads the host has stalled"
        if self._clock() - self._published > self._publish_limit:
            return "the verdict is no longer being updated"
        if self._probe_silence() > self._probe_limit:
            return "the loop that runs the probes has stalled"
        for loop, allowed in _FAILURES_ALLOWED.items():
            if self._failures[loop] > allowed:
                return f"the {loop} loop keeps failing"
        return None

    def problem(self) -> str | None:
        """What is wrong with the daemon itself, if anything. A stuck GPU is a condition instead."""
        failing = sorted(loop for loop, count in self._failures.copy().items() if count)
        failures = f"{', '.join(failing)} failed; see the log" if failing else None
        return "; ".join(filter(None, (self.stall(), failures))) or None

    def _probe_silence(self) -> float:
        began = self._probing_since
        moments = [since for thread, since in self._leftovers if thread.is_alive()]
        moments += [] if began is None else [max(began, self._heartbeats.latest)]
        return max([self._heartbeats.longest_silence(), *(self._clock() - each for each in moments)])
