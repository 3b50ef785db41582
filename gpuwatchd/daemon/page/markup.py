"""HTML in which every string is text. Only these functions make markup."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuwatchd.model.text import printable


@dataclass(frozen=True)
class Markup:
    source: str


Content = Markup | str | Iterable["Content"] | None


def tag(name: str, *children: Content, style: str = "") -> Markup:
    """`style` is the element's classes."""
    classes = f' class="{html.escape(style)}"' if style else ""
    return Markup(f"<{name}{classes}>{_source(children)}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup | None:
    """Without its empty columns. Each cell repeats its heading, for a phone's layout."""
    cells = [[_source(cell) for cell in row] for row in rows]
    if not cells:
        return None
    kept = [column for column in range(len(headings)) if any(row[column] for row in cells)]

    def cell(heading: str, source: str) -> Markup:
        return Markup(
            f'<td data-heading="{_source(heading)}"><div>{source}</div></td>' if source else "<td></td>"
        )

    return tag(
        "table",
        tag("thead", tag("tr", (tag("th", headings[column]) for column in kept))),
        tag("tbody", (tag("tr", (cell(headings[column], row[column]) for column in kept)) for row in cells)),
    )


def section(title: str, *children: Content) -> Markup | None:
    """Nothing, if there is nothing to put in it."""
    source = _source(children)
    return tag("section", tag("h2", title), Markup(source)) if source else None


def _source(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        # `printable` strips, and the spaces at the ends part a word from the element beside it.
        start, end = " " * content.startswith(" "), " " * content.endswith(" ")
        return f"{start}{html.escape(printable(content))}{end}"
    return "".join(map(_source, content))
