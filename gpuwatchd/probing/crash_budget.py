"""Limiting how many workers may crash or hang in one probe run."""

from collections import Counter

from gpuwatchd.model.results import Result
from gpuwatchd.worker.cases import Case

_DEATHS_BEFORE_SKIPPING = 2


class CrashBudget:
    """Counts confirmed worker deaths in one probe run, and says which remaining cases to skip.

    After two deaths with the same cause, a probe's remaining cases on that backend are skipped.
    """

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
        """Whether to skip `case` because others hung, since each hang may reset the GPU.

        Two hangs in one probe rule out that probe. Hangs in two probes rule out every case.
        """
        return self._hangs[case.probe] >= _DEATHS_BEFORE_SKIPPING or len(self._hangs) > 1

    def reason_to_skip(self, case: Case) -> str | None:
        if self.would_hang(case):
            return "other cases have hung this GPU"
        for (probe, backend, cause), count in self._deaths.items():
            if count >= _DEATHS_BEFORE_SKIPPING and (probe, backend) == (case.probe, case.backend):
                return f"{count} cases like it already died of {cause}"
        return None
