"""Text for people. Everything passes through `cell`, so no text is read as markup or control codes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuwatchd.model.text import printable

if TYPE_CHECKING:
    from rich.text import Text

_STYLES = {
    "healthy": "green",
    "degraded": "yellow",
    "failed": "bold red",
    "unknown": "magenta",
    "notice": "cyan",
    "warning": "yellow",
    "critical": "bold red",
    "same": "green",
    "improved": "green",
    "inconclusive": "yellow",
    "regressed": "bold red",
}


class Cell(NamedTuple):
    plain: str
    # In rich's words.
    style: str = ""

    def __rich__(self) -> "Text":
        from rich.text import Text

        return Text(self.plain, self.style)


Rows = Sequence[Sequence[Cell]]


def cell(text: object, style: str | None = None) -> Cell:
    words = "" if text is None else printable(str(text))
    return Cell(words, _STYLES.get(style or words, style or ""))
