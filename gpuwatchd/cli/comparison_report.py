"""Giving a comparison to the user, in each form that was asked for."""

import argparse
import sys
from pathlib import Path

import msgspec

from gpuwatchd.cli.output import DEGRADED, FAILED, OK, print_json
from gpuwatchd.cli.terminal import Terminal, cell
from gpuwatchd.model.comparison import Comparison, Verdict
from gpuwatchd.model.errors import UsageError
from gpuwatchd.upgrade.markdown import render_markdown
from gpuwatchd.upgrade.shelf import check_writable, export
from gpuwatchd.upgrade.tables import describe_side, tables

EXIT_STATUS: dict[Verdict, int] = {"same": OK, "improved": OK, "inconclusive": DEGRADED, "regressed": FAILED}
_STANDARD_OUTPUT = "-"
_MAX_ROWS = 60
_STYLES = {
    **dict.fromkeys(("missing", "broke", "slower", "less accurate", "more memory", "backend lost"), "red"),
    **dict.fromkeys(("fixed", "faster", "more accurate", "less memory", "backend gained"), "green"),
    "too noisy to tell": "yellow",
}


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before measuring, so that minutes of work are not lost to a mistyped path."""
    targets = [each for each in (arguments.markdown, arguments.html) if each is not None]
    if targets.count(_STANDARD_OUTPUT) + arguments.json > 1:
        raise UsageError("only one of --json, --markdown and --html can go to standard output; name a file")
    for target in targets:
        if target != _STANDARD_OUTPUT:
            check_writable(Path(target), replace=True)


def present_comparison(comparison: Comparison, arguments: argparse.Namespace) -> int:
    documents = []
    if arguments.markdown is not None:
        documents.append((arguments.markdown, render_markdown(comparison)))
    if arguments.html is not None:
        from gpuwatchd.upgrade.html import render_html

        documents.append((arguments.html, render_html(comparison)))
    try:
        for target, text in documents:
            if target == _STANDARD_OUTPUT:
                sys.stdout.buffer.write(text.encode())
            else:
                export(Path(target), text.encode(), replace=True)
    except UsageError:
        # The verdict is still worth having.
        if not arguments.json:
            _print(comparison)
        raise
    if arguments.json:
        print_json(**msgspec.structs.asdict(comparison))
    elif all(target != _STANDARD_OUTPUT for target, _ in documents):
        _print(comparison)
    return EXIT_STATUS[comparison.verdict]


def _print(comparison: Comparison) -> None:
    terminal = Terminal()
    terminal.line(cell(f"{comparison.verdict.upper()}:", comparison.verdict), comparison.summary)
    terminal.line("Before:", describe_side(comparison.before))
    terminal.line("After:", describe_side(comparison.after))
    for table in tables(comparison):
        if not table.rows:
            terminal.line()
            terminal.line(table.when_empty or "")
            continue
        rows = ([cell(text, _STYLES.get(text, "none")) for text in row] for row in table.rows[:_MAX_ROWS])
        terminal.table([heading.upper() for heading in table.headings], rows, title=table.title)
        if len(table.rows) > _MAX_ROWS:
            terminal.line(f"and {len(table.rows) - _MAX_ROWS} more, which --html, --markdown and --json list")
    for advice in comparison.advice:
        terminal.line()
        terminal.line(advice)
