"""Writing for people. Everything passes through `cell`, so no text is read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuwatchd.model.findings import Finding
from gpuwatchd.model.text import printable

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
_WHOSE = {
    "hardware": "the hardware",
    "driver": "the driver",
    "stack": "the software stack",
    "host": "the host's set-up",
    "workload": "the job",
    "undetermined": "undetermined",
}
# In a pipe nothing is wrapped, so that a line can be searched for.
_UNLIMITED_WIDTH = 10_000
_EVIDENCE_CHARACTERS = 400


def cell(text: object, style: str | None = None) -> Text:
    words = "" if text is None else printable(str(text))
    return Text(words, style=_STYLES.get(style or words, style or ""))


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False, width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)

    def line(self, *parts: Text | str) -> None:
        self._console.print(Text(" ").join(part if isinstance(part, Text) else cell(part) for part in parts))

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
    ) -> None:
        """Columns with nothing in them are left out."""
        cells = [[each if isinstance(each, Text) else cell(each) for each in row] for row in rows]
        if not cells:
            return
        used = [index for index in range(len(headings)) if any(row[index].plain for row in cells)]
        table = Table(box=None, pad_edge=False)
        for index in used:
            table.add_column(cell(headings[index]), overflow="fold", no_wrap=headings[index] == "GPU")
        for row in cells:
            table.add_row(*(row[index] for index in used))
        self.line()
        if title:
            self.line(cell(title, "bold underline"))
        self._print_trimmed(table)

    def finding(
        self, found: Finding, label: str, remarks: Sequence[str] = (), *, brief: bool = False
    ) -> None:
        self.line()
        self.line(
            cell(label, found.severity),
            cell(found.cause, "bold"),
            *([f"({'; '.join(remarks)})"] if remarks else []),
        )
        details = [("What", found.summary), ("Whose", _WHOSE[found.blame])]
        details += (
            ("Evidence", printable(line, _EVIDENCE_CHARACTERS))
            for line in found.evidence[: 1 if brief else None]
        )
        details += [] if brief else [("To do", found.advice)]
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for index, (name, text) in enumerate(details):
            grid.add_row(cell("" if index and details[index - 1][0] == name else name, "dim"), cell(text))
        self._print_trimmed(Padding(grid, (0, 0, 0, 2), expand=False))

    def _print_trimmed(self, table: Table | Padding) -> None:
        """rich pads each line to the widest, which would fill a pipe with spaces."""
        for segments in self._console.render_lines(table, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._console.print(line, soft_wrap=True)
