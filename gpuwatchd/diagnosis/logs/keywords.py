"""The literal text that a pattern cannot match without.

One automaton for all the patterns outgrows any cache on varied text, while one for their keywords
stays small and fast. So a log is searched for keywords, and only the lines that have one meet a pattern.
"""

import re
from collections import deque
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\\Q.*?(?:\\E|$) | \\[xpP]\{[^}]*\} | \\x.. | \\[pP]. | \\\d{1,3} | \\.
      | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]
      | \(\?[imsU-]*\) | \((?:\?P?<\w+>|\?[imsU-]*:)?
      | (?:[?*+]|\{\d+(?:,\d*)?\})\??
      | .""",
    re.VERBOSE | re.DOTALL,
)
_REPEAT = re.compile(r"[?*+]|\{\d")
# A repeat after one of these applies to what came before it.
_UNSEEN = re.compile(r"\(\?[imsU-]*\)|\\Q\\E")
_NOTHING = frozenset({""})
_MOST_SPELLINGS = 32
# Longer keywords tell lines apart no better, and only enlarge the automaton.
_LONGEST = 28


class _Texts(NamedTuple):
    """The literal texts of part of a pattern. Every match contains one; if `exact`, it equals one."""

    spellings: frozenset[str]
    exact: bool


def keywords(pattern: str) -> frozenset[str]:
    """Return lower-case texts, one of which is in every match of a valid pattern. One may be empty."""
    tokens = deque(token for token in _TOKEN.findall(pattern) if not _UNSEEN.fullmatch(token))
    spellings = _alternatives(tokens).spellings
    return frozenset(text[-_LONGEST:] for text in spellings)


def _alternatives(tokens: deque[str]) -> _Texts:
    branches = [_sequence(tokens)]
    while tokens and tokens.popleft() == "|":
        branches.append(_sequence(tokens))
    spellings = frozenset(text for branch in branches for text in branch.spellings)
    return _Texts(spellings, all(branch.exact for branch in branches))


def _sequence(tokens: deque[str]) -> _Texts:
    finished: list[frozenset[str]] = []
    run = _NOTHING
    while tokens and tokens[0] not in ("|", ")"):
        item = _repeated(_item(tokens), tokens)
        if item.exact and len(run) * len(item.spellings) <= _MOST_SPELLINGS:
            run = frozenset(start + end for start in run for end in item.spellings)
        else:
            finished += [run, item.spellings]
            run = item.spellings if item.exact else _NOTHING
    return _Texts(max([*finished, run], key=lambda texts: min(map(len, texts))), exact=not finished)


def _item(tokens: deque[str]) -> _Texts:
    token = tokens.popleft()
    if token in ("^", "$", r"\b"):
        return _Texts(_NOTHING, exact=True)
    if token.startswith("("):
        return _alternatives(tokens)
    if not token.isascii():
        return _Texts(_NOTHING, exact=False)
    if (len(token) == 1 and token != ".") or re.fullmatch(r"\\\W", token):
        return _Texts(frozenset({token[-1].lower()}), exact=True)
    return _Texts(_NOTHING, exact=False)


def _repeated(item: _Texts, tokens: deque[str]) -> _Texts:
    if not tokens or not _REPEAT.match(tokens[0]):
        return item
    repeat = tokens.popleft()
    if repeat.startswith("?") and item.exact:
        return _repeated(_Texts(item.spellings | _NOTHING, exact=True), tokens)
    return _repeated(_Texts(item.spellings if repeat.startswith("+") else _NOTHING, exact=False), tokens)
