"""Handing freed memory back to the kernel."""

import contextlib
import ctypes

_C_LIBRARY = ctypes.CDLL(None)


def trim_heap() -> None:
    """glibc keeps what each of a round's threads freed in an arena of its own. musl has no such call."""
    with contextlib.suppress(AttributeError):
        _C_LIBRARY.malloc_trim(0)
