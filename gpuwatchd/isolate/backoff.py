"""Back-off for automatic isolations, and for cases that crash round after round."""

from gpuwatchd.isolate.evidence import GPU_FAULTS
from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.records import CrashStreak, IsolationAttempts, ProbeRecord, probe_key
from gpuwatchd.model.state import State
from gpuwatchd.state.cursors import CRASH_STREAKS, ISOLATION_ATTEMPTS, read_cursor, write_cursor

_LONGEST_WAIT_SECONDS = 86400
_FORGOTTEN_AFTER_SECONDS = 7 * 86400
_FIRST_RETRY_SECONDS = 60
_FIRST_REPEAT_SECONDS = 3600
_ROUNDS_BEFORE_BACKOFF = 3


def may_attempt(state: State, key: str, now: float) -> bool:
    return now >= _attempts(state).get(key, IsolationAttempts()).not_before


def note_attempt(state: State, key: str, now: float) -> None:
    """Record an attempt before its first trial.

    Then a trial that takes the whole machine down is not retried at every boot.
    """
    known = {k: v for k, v in _attempts(state).items() if now - v.not_before < _FORGOTTEN_AFTER_SECONDS}
    attempts = known.setdefault(key, IsolationAttempts())
    attempts.unfinished += 1
    write_cursor(state, ISOLATION_ATTEMPTS, known)
    note_interruption(state, key, now)


def note_interruption(state: State, key: str, now: float) -> None:
    known = _attempts(state)
    attempts = known.setdefault(key, IsolationAttempts())
    attempts.not_before = now + _doubled(_FIRST_RETRY_SECONDS, 2 * (attempts.unfinished - 1))
    write_cursor(state, ISOLATION_ATTEMPTS, known)


def note_verdict(state: State, key: str, now: float) -> None:
    """Record a finished isolation. The failure's first return is isolated at once; later ones back off."""
    known = _attempts(state)
    before = known.get(key, IsolationAttempts()).finished
    wait = _doubled(_FIRST_REPEAT_SECONDS, before - 1) if before else 0
    known[key] = IsolationAttempts(finished=before + 1, not_before=now + wait)
    write_cursor(state, ISOLATION_ATTEMPTS, known)


def crashes_to_count(state: State) -> bool:
    return _streaks(state) != _next_streaks(state, interval=0)


def count_crashes(state: State, interval: float) -> None:
    """Update the crash streaks from the probe records that are new since the last call."""
    write_cursor(state, CRASH_STREAKS, _next_streaks(state, interval))


def backed_off_cases(state: State, gpu_id: str, environment_name: str, now: float) -> dict[str, str]:
    """The crashing cases that the daemon's rounds skip, with reasons. Clearing the condition ends that."""
    backed_off = {}
    for key, streak in _streaks(state).items():
        record = state.probes.get(key)
        if record is None or key != probe_key(gpu_id, environment_name, record.probe):
            continue
        if now < streak.until and streak.stack == record.stack and _has_condition(state, record, streak):
            reason = (
                f"resting after crashes in {streak.rounds} rounds running; `gpuwatchd check` still runs it"
            )
            backed_off.update(dict.fromkeys(streak.cases, reason))
    return backed_off


def _next_streaks(state: State, interval: float) -> dict[str, CrashStreak]:
    before = _streaks(state)
    streaks = {key: _extended(before.get(key), record, interval) for key, record in state.probes.items()}
    return {
        key: each for key, each in streaks.items() if each and _has_condition(state, state.probes[key], each)
    }


def _extended(streak: CrashStreak | None, record: ProbeRecord, interval: float) -> CrashStreak | None:
    streak = streak if streak and streak.stack == record.stack else None
    crashed = [
        each
        for each in record.results
        if each.counts and (each.outcome == "crash" or each.cause in GPU_FAULTS)
    ]
    if streak and any(each.seed == streak.seed for each in crashed):
        return streak
    if not crashed:
        ran = {each.key for each in record.results if each.outcome != "skipped"}
        return streak if streak and not ran.intersection(streak.cases) else None
    # Those that were skipped for being like the crashed ones would crash in their place.
    backends = {each.backend for each in crashed}
    alike = [each for each in record.results if each.outcome == "skipped" and each.backend in backends]
    rounds = streak.rounds + 1 if streak else 1
    wait = _doubled(2 * interval, rounds - _ROUNDS_BEFORE_BACKOFF) if rounds >= _ROUNDS_BEFORE_BACKOFF else 0
    return CrashStreak(
        rounds=rounds,
        cases=[each.key for each in (*crashed, *alike)],
        stack=record.stack,
        seed=crashed[0].seed,
        until=record.finished + wait,
    )


def _has_condition(state: State, record: ProbeRecord, streak: CrashStreak) -> bool:
    return any(
        (each.gpu, each.environment) == (record.gpu, record.environment)
        and set(each.cases) & set(streak.cases)
        for each in state.conditions.values()
    )


def _doubled(seconds: float, times: int) -> float:
    return backoff_seconds(seconds, doublings=times, longest=_LONGEST_WAIT_SECONDS)


def _attempts(state: State) -> dict[str, IsolationAttempts]:
    return read_cursor(state, ISOLATION_ATTEMPTS, dict[str, IsolationAttempts]) or {}


def _streaks(state: State) -> dict[str, CrashStreak]:
    return read_cursor(state, CRASH_STREAKS, dict[str, CrashStreak]) or {}
