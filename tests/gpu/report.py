"""The run's one report, in Markdown."""

import re
from collections import Counter, defaultdict
from datetime import datetime, timezone

_FAILURE_CHARACTERS = 4000


class Report:
    def __init__(self):
        self.refusal = None
        self._started = datetime.now(timezone.utc)
        self._outcomes = {}
        self._tables = defaultdict(list)

    def add(self, title, row):
        """The keys of a table's first row are its columns."""
        self._tables[title].append(row)

    def conclude(self, check, outcome, detail=""):
        self._outcomes[check] = (outcome, detail)

    def markdown(self):
        lines = ["# gpuwatchd acceptance run", "", f"Started {self._started:%Y-%m-%d %H:%M} UTC.", ""]
        lines += [f"**{self._verdict()}**", ""]
        checks = [
            {"Check": check, "Outcome": outcome, "Note": detail.partition("\n")[0][:200]}
            for check, (outcome, detail) in self._outcomes.items()
        ]
        for title, rows in {"Checks": checks, **self._tables}.items():
            lines += [f"## {title}", "", *_table(rows), ""] if rows else []
        for check, (outcome, detail) in self._outcomes.items():
            if outcome == "fail":
                shown = (f"    {_plain(line)}" for line in detail[:_FAILURE_CHARACTERS].splitlines())
                lines += [f"## Failure: {_cell(check)}", "", *shown, ""]
        return "\n".join(lines)

    def _verdict(self):
        if self.refusal:
            return f"Could not run: {_cell(self.refusal)}"
        counts = Counter(outcome for outcome, _ in self._outcomes.values())
        word = (
            "Failed"
            if counts["fail"]
            else "Incomplete"
            if counts["not run"] or not counts["pass"]
            else "Passed"
        )
        return f"{word}: " + ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))


def _table(rows):
    columns = list(rows[0])
    lines = [map(_cell, columns), ["---"] * len(columns), *([_cell(row[c]) for c in columns] for row in rows)]
    return [f"| {' | '.join(line)} |" for line in lines]


def _cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else re.sub(r"([\\`*|<\[])", r"\\\1", _plain(str(value)))


def _plain(text):
    return "".join(character if character.isprintable() else " " for character in text)
