"""Laying out cells with rich, which wraps them to the terminal and knows how wide each character is."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuwatchd.cli.cells import Cell, Rows
from gpuwatchd.cli.plain_layout import UNLIMITED_WIDTH


class RichLayout:
    def __init__(self) -> None:
        self._console = Console(highlight=False, width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)

    def line(self, cells: Sequence[Cell]) -> None:
        self._console.print(Text(" ").join(Text(*each) for each in cells))

    def table(self, headings: Sequence[Cell], rows: Rows) -> None:
        table = Table(box=None, pad_edge=False)
        for heading in headings:
            table.add_column(Text(*heading), overflow="fold", no_wrap=heading.plain == "GPU")
        for row in rows:
            table.add_row(*(Text(*each) for each in row))
        self._print_trimmed(table)

    def details(self, rows: Rows) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for row in rows:
            grid.add_row(*(Text(*each) for each in row))
        self._print_trimmed(Padding(grid, (0, 0, 0, 2), expand=False))

    def _print_trimmed(self, table: Table | Padding) -> None:
        """rich pads each line to the widest, which would fill a pipe with spaces."""
        for segments in self._console.render_lines(table, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._console.print(line, soft_wrap=True)
