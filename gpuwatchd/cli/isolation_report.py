"""An isolation for people: the trials, then the verdict and what to do meanwhile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuwatchd.cli.terminal import Cell, Terminal, cell
from gpuwatchd.model.isolation import Boundary, Isolation, Parameters, Trial
from gpuwatchd.model.text import printable
from gpuwatchd.worker.cases import REPEAT_SECONDS

_NAMES = ("probe", "case", "variant", REPEAT_SECONDS)
_NOTE_CHARACTERS = 100


def print_isolation(
    isolation: Isolation, *, asked_for: Path | None, written: Path | None, kept: Path | None
) -> None:
    terminal = Terminal()
    if isolation.case is None:
        terminal.line(isolation.summary)
    else:
        _print_findings(terminal, isolation)
    if written:
        terminal.line()
        terminal.line(
            cell("Reproducer:", "bold"), str(written), *([f"(the old file is now {kept})"] if kept else [])
        )
    elif asked_for:
        terminal.line(f"{asked_for} was not written, because no trial showed the failure.")


def _print_findings(terminal: Terminal, isolation: Isolation) -> None:
    place = f"on {isolation.gpu} in {isolation.environment}:"
    terminal.line(
        cell(f"{isolation.probe}/{isolation.case}", "bold"), place, f"{isolation.cause} ({isolation.message})"
    )
    terminal.table(("TRIAL", "RESULT", "NOTE"), _trial_rows(isolation.trials))
    terminal.line()
    terminal.line(cell(f"VERDICT: {isolation.blame}.", "bold"), isolation.summary)
    details = [
        ("Smallest failing:", isolation.smallest_failing and _describe(isolation.smallest_failing)),
        *(("Boundary:", _boundary(boundary)) for boundary in isolation.boundaries),
        ("Operator:", isolation.operator),
        ("To settle it:", isolation.to_settle),
        ("Trials:", f"{len(isolation.trials)} in {isolation.seconds:.0f}s"),
    ]
    for label, text in details:
        if text:
            terminal.line(cell(label, "dim"), text)
    for workaround in isolation.workarounds:
        terminal.line()
        terminal.line(cell("Workaround:", "bold"), workaround.summary)
        for line in workaround.lines:
            # Not through rich, whose wrapping would break a pasted line.
            print(printable(line))


def _trial_rows(trials: Sequence[Trial]) -> Iterator[tuple[str, Cell, str]]:
    """Repeats of one change share a row."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.change, str(trial.parameters)), []).append(trial)
    for (change, _), group in groups.items():
        counts = Counter(trial.outcome for trial in group)
        words = ", ".join(
            outcome if len(group) == 1 else f"{count} {outcome}" for outcome, count in counts.items()
        )
        style = "red" if any(trial.same_failure for trial in group) else "green" if counts["pass"] else "dim"
        aside = next((trial for trial in group if not trial.same_failure and trial.message), None)
        lead = "" if aside is None or aside.outcome == "skipped" else "another failure: "
        yield (
            change,
            cell(words, style),
            printable(f"{lead}{aside.message}", _NOTE_CHARACTERS) if aside else "",
        )


def _describe(parameters: Parameters) -> str:
    return ", ".join(f"{name} {value}" for name, value in parameters.items() if value and name not in _NAMES)


def _boundary(boundary: Boundary) -> str:
    fails = f"{boundary.dimension} {boundary.smallest_failing} fails"
    if boundary.largest_passing is not None:
        return f"{fails} and {boundary.largest_passing} passes"
    return (
        f"{fails}, so no size avoids it"
        if boundary.smallest_failing == 1
        else f"{fails}; no pass below is confirmed"
    )
