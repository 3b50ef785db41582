"""Regular expressions through RE2, whose matching time is linear whatever the pattern."""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import groupby
from typing import Protocol, cast

import re2

# Upper limits, not allocations: RE2 builds an automaton's states only as the text calls for them.
_RULE_BYTES = 512 << 10
_KEYWORD_BYTES = 32 << 20


class Match(Protocol):
    """The part of RE2's match object that gpuwatchd uses."""

    def span(self) -> tuple[int, int]: ...
    def group(self) -> bytes: ...
    def groups(self) -> tuple[bytes | None, ...]: ...


class Pattern(Protocol):
    """The part of RE2's compiled pattern that gpuwatchd uses."""

    def search(self, text: bytes, pos: int = 0) -> Match | None: ...
    def finditer(self, text: bytes) -> Iterator[Match]: ...


def _options(*, capture: bool, memory: int = _RULE_BYTES) -> re2.Options:
    options = re2.Options()
    # Bytes as they are, so that invalid UTF-8 does not stop a match.
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.never_nl = True
    options.never_capture = not capture
    options.log_errors = False
    options.max_mem = memory
    return options


def _either(patterns: Iterable[str]) -> bytes:
    return ("(?m)" + "|".join(f"(?:{pattern})" for pattern in patterns)).encode()


@cache
def compiled(*patterns: str, capture: bool = False) -> Pattern:
    """Return a pattern that matches wherever one of `patterns` does."""
    return cast(Pattern, re2.compile(_either(patterns), _options(capture=capture)))


@lru_cache(maxsize=4)
def any_text(texts: tuple[str, ...]) -> Pattern:
    """Return a pattern that matches wherever one of `texts`, all ASCII, starts."""
    options = _options(capture=False, memory=_KEYWORD_BYTES)
    return cast(Pattern, re2.compile(_as_trie(sorted(texts)).encode(), options))


def _as_trie(texts: list[str]) -> str:
    # Shared prefixes keep the automaton's states small.
    if not texts or not texts[0]:
        return ""
    branches = [
        f"\\x{ord(first):02x}" + _as_trie([text[1:] for text in group])
        for first, group in groupby(texts, key=lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def syntax_error(*patterns: str) -> str | None:
    try:
        # One by one first: brackets that are unbalanced in a pattern can pair up with those around it.
        for pattern in patterns:
            re2.compile(pattern.encode(), _options(capture=True))
        compiled(*patterns, capture=True)
    except re2.error as error:
        reason = error.args[0]
        return reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)
    return None
