"""Reading `probes.full_cron` as crontab(5) does, and `probes.full_timezone`.

APScheduler's own parser counts weekdays from Monday and requires both day fields to match, so the
scheduler is given plain sets of numbers.
"""

import calendar
import difflib
import re
import zoneinfo
from dataclasses import dataclass
from typing import NamedTuple

from gpuwatchd.model.errors import UsageError

_ITEM = re.compile(r"(?:\*|(?P<first>\w{1,9})(?:-(?P<last>\w{1,9}))?)(?:/(?P<step>\d{1,9}))?", re.ASCII)
_LEAP_YEAR = 2000


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    # Names for the values from `low` upward, such as "jan".
    names: tuple[str, ...] = ()


_MINUTE = _Field("minute", 0, 59)
_HOUR = _Field("hour", 0, 23)
_DAY = _Field("day of the month", 1, 31)
_MONTH = _Field(
    "month", 1, 12, ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
)
_WEEKDAY = _Field("day of the week", 0, 7, ("sun", "mon", "tue", "wed", "thu", "fri", "sat"))


class Days(NamedTuple):
    """The dates that are both one of these days of the month and one of these weekdays."""

    of_month: frozenset[int]
    # Sunday is 0.
    of_week: frozenset[int]


@dataclass(frozen=True)
class Cron:
    """A cron expression with its ranges, steps and names expanded."""

    minutes: frozenset[int]
    hours: frozenset[int]
    months: frozenset[int]
    # A date needs to match only one of these.
    days: tuple[Days, ...]


def parse_cron(expression: str) -> Cron | None:
    """Parse five crontab fields. Return None for an empty expression."""
    try:
        return _parse(expression.lower().split()) if expression.strip() else None
    except ValueError as error:
        raise UsageError(f"probes.full_cron {expression!r:.80}: {error}") from None


def parse_timezone(name: str) -> zoneinfo.ZoneInfo | None:
    """Look up an IANA time zone. An empty name gives None, which to `datetime` means the host's zone."""
    name = name.strip()
    try:
        return zoneinfo.ZoneInfo(name) if name else None
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = {each.lower(): each for each in zoneinfo.available_timezones()}
    if close := difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=0.8):
        fix = f"did you mean {known[close[0]]!r}?"
    elif known:
        fix = "use an IANA name such as Europe/Berlin"
    else:
        fix = "install tzdata, since this host has no time zone database"
    raise UsageError(f"probes.full_timezone {name!r:.80} is not a known time zone; {fix}")


def _parse(fields: list[str]) -> Cron:
    if len(fields) != 5:
        raise ValueError(
            "it needs five fields; write minute, hour, day of the month, month and day of the week, as in "
            '"30 2 * * *"'
        )
    minutes, hours, days, months, weekdays = map(_values, fields, (_MINUTE, _HOUR, _DAY, _MONTH, _WEEKDAY))
    weekdays = frozenset(day % 7 for day in weekdays)
    # As in cron, either day field is enough, unless one of them starts with a star.
    if fields[2].startswith("*") or fields[4].startswith("*"):
        choices = [Days(days, weekdays)]
    else:
        choices = [Days(days, frozenset(range(7))), Days(_values("*", _DAY), weekdays)]
    longest_month = max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in months)
    possible = tuple(each for each in choices if min(each.of_month) <= longest_month)
    if not possible:
        raise ValueError("it never fires, since none of its months has such a day; correct the day or month")
    return Cron(minutes, hours, months, possible)


def _values(text: str, field: _Field) -> frozenset[int]:
    return frozenset(value for item in text.split(",") for value in _range(item, field))


def _range(item: str, field: _Field) -> range:
    parts = _ITEM.fullmatch(item)
    if not parts:
        raise ValueError(f"cannot read {item!r:.40} as the {field.name}; write it like *, 1, 1-5, 1,3 or */2")
    first, last, step = field.low, field.high, int(parts["step"] or 1)
    if parts["first"]:
        first, last = _number(parts["first"], field), _number(parts["last"] or parts["first"], field)
        if parts["step"] and not parts["last"]:
            raise ValueError(f"the step in {item!r} needs a range; write {first}-{field.high}/{step}")
    if field is _WEEKDAY and last == 0 < first:
        last = 7
    if first > last:
        raise ValueError(f"the range {item!r} runs backward; write {first}-{field.high},{field.low}-{last}")
    most = field.high - field.low + 1
    if not 1 <= step <= most:
        raise ValueError(f"the step in {item!r} is out of range for the {field.name}; use 1 to {most}")
    return range(first, last + 1, step)


def _number(word: str, field: _Field) -> int:
    if word in field.names:
        return field.low + field.names.index(word)
    if word.isdigit() and field.low <= int(word) <= field.high:
        return int(word)
    names = f", or {field.names[0]} to {field.names[-1]}" if field.names else ""
    raise ValueError(f"the {field.name} cannot be {word!r}; use {field.low} to {field.high}{names}")
