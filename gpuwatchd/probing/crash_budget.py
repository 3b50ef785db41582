"""The cases that have cost a worker its life in one probe run, and the others that they speak for."""

from collections import Counter

from gpuwatchd.model.results import Result
from gpuwatchd.worker.cases import Case

_DEATHS_BEFORE_SKIPPING = 2


class CrashBudget:
    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._deaths: Counter[tuple[str, str | None, str | None]] = Counter()
        # By probe.
        self._hangs: Counter[str] = Counter()

    def add(self, case: Case, result: Result) -> None:
        self._deaths[case.probe, case.backend, result.cause] += 1
        if self._on_gpu and result.hung:
            self._hangs[case.probe] += 1

    def repeats(self, result: Result) -> bool:
        """Whether an earlier worker died in the same way, which confirms this death."""
        same = any((probe, cause) == (result.probe, result.cause) for probe, _, cause in self._deaths)
        return same or (result.hung and bool(self._hangs))

    def would_hang(self, case: Case) -> bool:
        """A hang may reset the GPU, so it rules out its whole probe, and everything if two probes hang."""
        return self._hangs[case.probe] >= _DEATHS_BEFORE_SKIPPING or len(self._hangs) > 1

    def reason_to_skip(self, case: Case) -> str | None:
        if self.would_hang(case):
            return "other cases have hung this GPU"
        for (probe, backend, cause), count in self._deaths.items():
            if count >= _DEATHS_BEFORE_SKIPPING and (probe, backend) == (case.probe, case.backend):
                return f"{count} cases like it already died of {cause}"
        return None
