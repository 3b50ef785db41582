"""Exponential back-off."""

# Far past any limit in use, and far short of a float's overflow.
_MOST_DOUBLINGS = 64


def backoff_seconds(first: float, *, doublings: int, longest: float) -> float:
    """The wait `first`, doubled so many times, up to `longest`."""
    return min(first * 2.0 ** min(doublings, _MOST_DOUBLINGS), longest)
