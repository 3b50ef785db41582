"""A line's shape: its text with every hex digit zeroed.

Lines that differ only in timestamps, thread indices or addresses have the same shape.
"""

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)


def shape_of(text: bytes) -> bytes:
    return text.translate(_DIGITS_TO_ZERO)
