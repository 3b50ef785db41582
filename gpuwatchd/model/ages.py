"""How long something took or has lasted, rounded for people, on the page and in the terminal alike."""

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def age(seconds: float) -> str:
    """Format a duration like "5 min"."""
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{max(seconds, 0) / size:.0f} {unit}"


def terse_age(seconds: float) -> str:
    """Format a duration like "5m", which is how options take durations."""
    count, unit = age(seconds).split()
    return count + unit[0]
