"""Telling a driver's passing trouble from one that lasts."""

from typing import NamedTuple

from gpuwatchd.config.settings import Settings
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Streak
from gpuwatchd.state.conditions.maintenance import in_maintenance
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.cursors import STREAKS, read_cursor, write_cursor


class _Limit(NamedTuple):
    """When a trouble has lasted: it showed in this many samples in a row, over this long, in one boot."""

    samples: int
    seconds: float
    # Samples further apart say nothing about the time between them.
    longest_gap: float


_LIMITS = {
    # A driver call can stall for most of a minute and then return. The gaps suit a `check` run by cron.
    "gpu_hang": _Limit(samples=5, seconds=120, longest_gap=600),
    "gpu_lost": _Limit(samples=3, seconds=20, longest_gap=600),
}


def lasting_troubles(step: Step, sample: HostSample, settings: Settings) -> set[tuple[str | None, str]]:
    """Count this sample's hung calls and unexplained errors. Return the GPU and cause of those that last."""
    troubles: list[tuple[str | None, str]] = [(gpu, "gpu_lost") for gpu in sample.maybe_lost]
    troubles += ((gpu.id, "gpu_hang") for gpu in sample.gpus if gpu.state == "hung")
    before = read_cursor(step.state, STREAKS, dict[str, Streak]) or {}
    streaks, lasting = {}, set()
    for gpu, cause in troubles:
        if in_maintenance(step, gpu):
            continue
        key, limit = f"{gpu or ''}|{cause}", _LIMITS[cause]
        gap = max(limit.longest_gap, 3 * settings.telemetry.interval)
        earlier = before.get(key)
        if earlier is None or earlier.boot_id != step.boot_id or not 0 <= step.now - earlier.seen <= gap:
            earlier = Streak(step.boot_id, step.now, step.now, 0)
        streak = streaks[key] = Streak(step.boot_id, earlier.since, step.now, earlier.samples + 1)
        has_lasted = streak.samples >= limit.samples and step.now - streak.since >= limit.seconds
        if has_lasted or _is_established(step, gpu, cause):
            lasting.add((gpu, cause))
    if streaks != before:
        write_cursor(step.state, STREAKS, streaks)
    return lasting


def _is_established(step: Step, gpu: str | None, cause: str) -> bool:
    """Whether the host has already shown this fault, and nothing has ended it."""
    return any(
        (each.gpu, each.cause, each.severity, each.boot_id) == (gpu, cause, "critical", step.boot_id)
        and "reading" in each.cleared_by
        for each in step.conditions()
    )
