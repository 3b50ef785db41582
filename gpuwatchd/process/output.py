"""Keeping a bounded part of a child's output."""

_HEAD_BYTES = 16 << 10
_TAIL_BYTES = 48 << 10


class CappedOutput:
    """A bounded copy of a stream: its start, where warnings are, and its end, where the final error is."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        excess = len(self._kept) - _HEAD_BYTES - _TAIL_BYTES
        if excess > 0:
            del self._kept[_HEAD_BYTES : _HEAD_BYTES + excess]
            self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[:_HEAD_BYTES] + gap + self._kept[_HEAD_BYTES:]).decode(errors="replace")
