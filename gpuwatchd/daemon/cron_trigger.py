"""An APScheduler trigger for a cron expression in a time zone."""

from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache

from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger

from gpuwatchd.config.cron import Cron


class CrontabTrigger(BaseTrigger):
    """Fires once for each matching local time.

    A time that daylight saving repeats counts the first time. One that it skips comes that much later.
    """

    def __init__(self, cron: Cron, zone: tzinfo | None) -> None:
        self._zone = zone
        # These match local times that are labelled UTC. Given the zone, they fire twice in a repeated hour.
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
        # Every stored record is asked about again and again, with the state locked.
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
