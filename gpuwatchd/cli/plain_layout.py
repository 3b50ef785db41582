"""Laying out ASCII that fits just as rich would, whose import and tables would double the time of `status`.

Each method returns whether it could, and prints nothing if not.
"""

import contextlib
import os
import sys
import textwrap
from collections.abc import Sequence

from gpuwatchd.cli.cells import Cell, Rows

# In a pipe nothing is wrapped, so that a line can be searched for.
UNLIMITED_WIDTH = 10_000
_GAP = "  "
_CODES = {
    "bold": "1",
    "dim": "2",
    "underline": "4",
    "red": "31",
    "green": "32",
    "yellow": "33",
    "magenta": "35",
    "cyan": "36",
}


class PlainLayout:
    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._width = _terminal_width() if self._is_terminal else UNLIMITED_WIDTH
        self._has_colour = not os.environ.get("NO_COLOR")
        self._is_ordinary = not (
            {"FORCE_COLOR", "TTY_COMPATIBLE"} & os.environ.keys()
            or (self._is_terminal and os.environ.get("TERM", "").lower() in ("dumb", "unknown"))
        )

    def line(self, cells: Sequence[Cell]) -> bool:
        if not self._can_print([cells], sum(len(each.plain) + 1 for each in cells) - 1):
            return False
        print(" ".join(map(self._styled, cells)), flush=True)
        return True

    def table(self, headings: Sequence[Cell], rows: Rows) -> bool:
        return self._columns([[Cell(each.plain, f"bold {each.style}") for each in headings], *rows], "")

    def details(self, rows: Rows) -> bool:
        """Each row is a name and a text, which is wrapped between its words."""
        room = max(1, self._width - 2 * len(_GAP) - max(len(name.plain) for name, _ in rows))
        wrapper = textwrap.TextWrapper(room, break_long_words=False, break_on_hyphens=False)
        wrapped = [
            (Cell("") if number else name, Cell(part, text.style))
            for name, text in rows
            for number, part in enumerate(wrapper.wrap(text.plain) or [""])
        ]
        return self._columns(wrapped, indent=_GAP)

    def _columns(self, rows: Rows, indent: str) -> bool:
        widths = [max(len(each.plain) for each in column) for column in zip(*rows, strict=True)]
        if not self._can_print(rows, len(indent) + sum(widths) + len(_GAP) * (len(widths) - 1)):
            return False
        print("\n".join((indent + self._padded(row, widths)).rstrip() for row in rows), flush=True)
        return True

    def _padded(self, row: Sequence[Cell], widths: Sequence[int]) -> str:
        pairs = zip(row, widths, strict=True)
        return _GAP.join(self._styled(each) + " " * (width - len(each.plain)) for each, width in pairs)

    def _can_print(self, rows: Rows, width: int) -> bool:
        return (
            self._is_ordinary
            and width <= self._width
            and all(each.plain.isascii() and _is_known(each.style) for row in rows for each in row)
        )

    def _styled(self, cell: Cell) -> str:
        if not self._is_terminal or not cell.plain:
            return cell.plain
        codes = (_CODES[word] for word in cell.style.split() if word != "none")
        chosen = ";".join(code for code in codes if self._has_colour or not code.startswith("3"))
        return f"\x1b[{chosen}m{cell.plain}\x1b[0m" if chosen else cell.plain


def _is_known(style: str) -> bool:
    return style in ("", "none") or all(word in _CODES for word in style.split())


def _terminal_width() -> int:
    if (columns := os.environ.get("COLUMNS", "")).isdecimal():
        return int(columns)
    # In rich's order.
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            return os.get_terminal_size(descriptor).columns or 80
    return 80
