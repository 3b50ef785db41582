"""An APScheduler trigger for a cron expression in a time zone."""

from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache

from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger

from gpuwatchd.config.cron import Cron


class CrontabTrigger(BaseTrigger):
    """An APScheduler trigger that fires once for each local time that matches a cron expression.

    A time that daylight saving repeats fires only the first time. One that it skips fires later by the length
    of the gap, so 02:30 becomes 03:30.
    """

    def __init__(self, cron: Cron, zone: tzinfo | None) -> None:
        self._zone = zone
        # These match local times labelled as UTC. Given the real zone, they would fire twice in a repeated
        # hour.
        self._local_times = OrTrigger(
            [
                CronTrigger(
                    minute=_listed(cron.minutes),
                    hour=_listed(cron.hours),
                    month=_listed(cron.months),
                    day=_listed(days.of_month),
                    # APScheduler's Monday is 0.
                    day_of_week=_listed(frozenset((day - 1) % 7 for day in days.of_week)),
                    timezone=timezone.utc,
                )
                for days in cron.days
            ]
        )
        # Cached, because it is called for every stored record again and again, with the state locked.
        self.next_after = lru_cache(maxsize=1024)(self._next_after)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return datetime.fromtimestamp(self.next_after((previous_fire_time or now).timestamp()), timezone.utc)

    def _next_after(self, moment: float) -> float:
        """The first time that is later than `moment`. Both are Unix times."""
        local = datetime.fromtimestamp(moment, self._zone).replace(tzinfo=timezone.utc, microsecond=0)
        while True:
            local = self._local_times.get_next_fire_time(None, local + timedelta(seconds=1))
            found: float = local.replace(tzinfo=self._zone, fold=0).timestamp()
            if found > moment:
                return found


def _listed(values: frozenset[int]) -> str:
    return ",".join(map(str, sorted(values)))
