"""Rotating through the attention patterns of the forced backends, in the daemon's quick rounds.

cuDNN compiles a plan for every shape in every worker, which takes far longer than running it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gpuwatchd.model.records import Condition, ProbeRecord
from gpuwatchd.model.results import ProbeRun, Result
from gpuwatchd.worker.cases import SPECS, Case

# A round reads only one probe's record for the rotation. A second such probe must therefore fail here instead
# of being ignored.
(ROTATED_PROBE,) = (name for name, spec in SPECS.items() if spec.forces_attention_backends)
_LONGEST_WAIT_SECONDS = 86400


@dataclass(frozen=True)
class Rotation:
    """A round's place in the cycle of attention patterns, which decides the forced cases that it runs."""

    # Counts the daemon's rounds, so that the GPUs of one round run the same cases and can be compared.
    turn: int
    # The longest time until the next round.
    interval: float

    def deferred(
        self, cases: Sequence[Case], record: ProbeRecord | None, conditions: Iterable[Condition], now: float
    ) -> frozenset[str]:
        """The keys of the cases left for a later round. `record` is the last one of this boot and stack."""
        forced = [case.key for case in cases if case.probe == ROTATED_PROBE and case.backend != "default"]
        if not forced or record is None or record.outcome != "pass":
            return frozenset()
        patterns = list(dict.fromkeys(map(_pattern, forced)))
        by_next_round = now - record.finished + self.interval
        stored = {result.key for result in record.results}
        # What has failed on any GPU runs on all of them, until its condition ends.
        suspect = {key for condition in conditions for key in condition.cases}
        due = {
            patterns[self.turn % len(patterns)],
            *(
                each
                for each in patterns
                if record.waited.get(each, 0) + by_next_round > _LONGEST_WAIT_SECONDS
            ),
            *(_pattern(key) for key in forced if key in suspect or key not in stored),
        }
        return frozenset(key for key in forced if _pattern(key) not in due)


def carried_results(before: ProbeRecord, deferred: Collection[str]) -> list[Result]:
    """The previous results of the deferred cases, which they keep until they run again."""
    return [result for result in before.results if result.key in deferred]


def waiting_times(before: ProbeRecord, probe_run: ProbeRun) -> dict[str, float]:
    since_then = max(0.0, probe_run.finished - before.finished)
    patterns = {_pattern(result.key) for result in carried_results(before, probe_run.deferred)}
    return {pattern: before.waited.get(pattern, 0) + since_then for pattern in sorted(patterns)}


def _pattern(key: str) -> str:
    return key.split("-")[1]
