"""Keeping glibc from holding on to freed memory. Another C library has no such calls, and no need of them."""

import contextlib
import ctypes

_C_LIBRARY = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Limit malloc to one arena.

    Each round's threads would otherwise spread over more arenas, although the GIL lets only one run at a
    time.
    """
    with contextlib.suppress(AttributeError):
        _C_LIBRARY.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):
        _C_LIBRARY.malloc_trim(0)
