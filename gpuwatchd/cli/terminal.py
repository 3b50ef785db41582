"""Writing for people: lines, tables and findings."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpuwatchd.cli.cells import Cell
from gpuwatchd.cli.cells import cell as cell
from gpuwatchd.cli.plain_layout import PlainLayout
from gpuwatchd.daemon.ages import terse_age
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.text import printable

if TYPE_CHECKING:
    from rich.text import Text

    from gpuwatchd.cli.rich_layout import RichLayout

_WHOSE = {
    "hardware": "the hardware",
    "driver": "the driver",
    "stack": "the software stack",
    "host": "the host's set-up",
    "workload": "the job",
    "undetermined": "undetermined",
}
_EVIDENCE_CHARACTERS = 400

age = terse_age


class Terminal:
    def __init__(self) -> None:
        self._plain = PlainLayout()

    def line(self, *parts: "Cell | Text | str") -> None:
        cells = [cell(part) if isinstance(part, str) else Cell(part.plain, str(part.style)) for part in parts]
        if not self._plain.line(cells):
            self._rich.line(cells)

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
    ) -> None:
        """Columns with nothing in them are left out."""
        cells = [[each if isinstance(each, Cell) else cell(each) for each in row] for row in rows]
        if not cells:
            return
        used = [index for index in range(len(headings)) if any(row[index].plain for row in cells)]
        top = [cell(headings[index]) for index in used]
        body = [[row[index] for index in used] for row in cells]
        self.line()
        if title:
            self.line(cell(title, "bold underline"))
        if not (used and self._plain.table(top, body)):
            self._rich.table(top, body)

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
        rows = [
            (cell("" if index and details[index - 1][0] == name else name, "dim"), cell(text))
            for index, (name, text) in enumerate(details)
        ]
        if not self._plain.details(rows):
            self._rich.details(rows)

    @cached_property
    def _rich(self) -> "RichLayout":
        from gpuwatchd.cli.rich_layout import RichLayout

        return RichLayout()
