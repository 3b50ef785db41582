"""Lines have one shape when they differ only in their digits: timestamps, thread indices, addresses."""

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)


def shape_of(text: bytes) -> bytes:
    return text.translate(_DIGITS_TO_ZERO)
