"""Making text from logs, devices and users safe to print."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters, bidirectional overrides, line separators and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, limit: int = 2000) -> str:
    """Return `text` as one line of at most `limit` characters that cannot drive a terminal."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return _UNPRINTABLE.sub(" ", _ESCAPE_SEQUENCE.sub("", text)).strip()
