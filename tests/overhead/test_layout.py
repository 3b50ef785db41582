"""The quick layout of `status` beside rich's, which it must not be told from."""

import contextlib
import io
import os
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from gpuwatchd.cli.cells import cell
from gpuwatchd.cli.plain_layout import PlainLayout
from gpuwatchd.cli.rich_layout import RichLayout
from gpuwatchd.cli.terminal import Terminal
from gpuwatchd.daemon.ages import age, terse_age

STYLES = st.sampled_from([None, "none", "dim", "failed", "healthy", "notice", "unknown", "bold underline"])
WORDS = st.text("ab [/]:", max_size=14)
CELLS = st.builds(cell, WORDS, STYLES)
FILLED = CELLS.filter(lambda each: each.plain)
SENTENCES = st.builds(cell, st.lists(st.text("ab-.", max_size=9), max_size=20).map(" ".join))
HEADINGS = st.builds(cell, st.sampled_from(["GPU", "NAME", "SLURM JOB"]))
DRAWINGS = st.one_of(
    st.tuples(st.just("line"), st.lists(CELLS, max_size=4)),
    st.tuples(st.just("details"), st.lists(st.tuples(FILLED, SENTENCES), min_size=1, max_size=3)),
    st.tuples(
        st.just("table"),
        st.tuples(HEADINGS, HEADINGS, HEADINGS),
        st.lists(st.tuples(FILLED, CELLS, CELLS), min_size=1, max_size=3),
    ),
)


@contextlib.contextmanager
def screen(*, is_terminal, **variables):
    output = io.StringIO()
    output.isatty = lambda: is_terminal
    with mock.patch.dict(os.environ, {"TERM": "xterm", **variables}, clear=True):  # noqa: SIM117
        with contextlib.redirect_stdout(output):
            yield output


def as_seen(output):
    """Each line's characters, with the style of those that show one."""
    console = Console()
    return [
        [
            (character, character.strip() and line.get_style_at_offset(console, offset))
            for offset, character in enumerate(line.plain.rstrip())
        ]
        for line in map(Text.from_ansi, output.getvalue().split("\n"))
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(DRAWINGS, st.booleans(), st.integers(10, 60), st.sampled_from([{}, {"NO_COLOR": "1"}]))
def test_whatever_is_laid_out_plainly_looks_as_it_does_through_rich(drawing, is_terminal, width, variables):
    kind, *arguments = drawing
    with screen(is_terminal=is_terminal, COLUMNS=str(width), **variables) as plain:
        could = getattr(PlainLayout(), kind)(*arguments)
    with screen(is_terminal=is_terminal, COLUMNS=str(width), **variables) as rich:
        getattr(RichLayout(), kind)(*arguments)
    if not is_terminal:
        assert plain.getvalue() == rich.getvalue()
    elif could:
        assert as_seen(plain) == as_seen(rich)
    else:
        assert plain.getvalue() == ""


def test_what_is_too_wide_for_the_terminal_is_wrapped():
    with screen(is_terminal=True, COLUMNS="12") as output:
        Terminal().line("one two three four")
    assert output.getvalue().split("\n") == ["one two ", "three four", ""]


def test_columns_stay_aligned_beside_wide_characters():
    with screen(is_terminal=False) as output:
        Terminal().table(("USER", "PID"), [("山田太郎", 1), ("ada", 2)])
    assert output.getvalue() == "\nUSER      PID\n山田太郎  1\nada       2\n"


@pytest.mark.parametrize(
    ("is_terminal", "variables", "is_coloured"),
    [(True, {}, True), (True, {"TERM": "dumb"}, False), (False, {"FORCE_COLOR": "1"}, True)],
)
def test_colour_follows_the_usual_variables(is_terminal, variables, is_coloured):
    with screen(is_terminal=is_terminal, **variables) as output:
        Terminal().line("healthy")
    assert output.getvalue() == ("\x1b[32mhealthy\x1b[0m\n" if is_coloured else "healthy\n")


def test_an_age_takes_the_largest_unit_of_which_it_has_two():
    seconds = (-1, 119, 120, 7199, 7200, 3 * 86400)
    assert list(map(age, seconds)) == ["0 s", "119 s", "2 min", "120 min", "2 h", "3 d"]
    assert list(map(terse_age, seconds)) == ["0s", "119s", "2m", "120m", "2h", "3d"]
