"""Per-GPU exponential back-off, for work that keeps being interrupted or stays due."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import ProbeRun

# More doublings than any duration has room for.
_ATTEMPTS_KEPT = 64


class Backoff:
    """A wait for each GPU, which doubles with every attempt counted in the last `window` seconds."""

    def __init__(
        self,
        *,
        first: float,
        longest: float,
        window: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._first = first
        self._longest = longest
        self._window = window
        self._clock = clock
        self._attempts: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_ATTEMPTS_KEPT))
        self._not_before: dict[str, float] = {}

    def allows(self, gpu: str) -> bool:
        return self._clock() >= self._not_before.get(gpu, -math.inf)

    def count_attempt(self, gpu: str) -> None:
        self._attempts[gpu].append(self._clock())

    def start_wait(self, gpu: str, *, free_attempts: int = 0) -> None:
        """Start the GPU's wait. There is none until `free_attempts` have been counted."""
        now = self._clock()
        doublings = sum(now - at < self._window for at in self._attempts[gpu]) - free_attempts
        wait = (
            backoff_seconds(self._first, doublings=doublings, longest=self._longest) if doublings >= 0 else 0
        )
        self._not_before[gpu] = now + wait

    def end_waits(self) -> None:
        """Allow every GPU one attempt now. Those made so far still count."""
        self._not_before.clear()

    def note_round(self, probe_runs: Sequence[ProbeRun], still_due: Callable[[Gpu], bool]) -> None:
        """Reset the back-off of each GPU whose round completed, and lengthen it where a worker ran in vain.

        `still_due` catches a GPU that is due even after a complete round, which would otherwise be probed
        nonstop.
        """
        for gpu in {probe_run.gpu.id: probe_run.gpu for probe_run in probe_runs}.values():
            own = [probe_run for probe_run in probe_runs if probe_run.gpu.id == gpu.id]
            if not any(probe_run.interruption for probe_run in own) and not still_due(gpu):
                self._attempts.pop(gpu.id, None)
            elif any(probe_run.started_worker for probe_run in own):
                self.count_attempt(gpu.id)
            self.start_wait(gpu.id)
