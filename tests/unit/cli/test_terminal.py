"""How lines, tables and findings are laid out, in a pipe and at a terminal."""

import contextlib
import io
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwatchd.cli.terminal import Terminal, cell
from gpuwatchd.model.ages import age, terse_age
from gpuwatchd.model.findings import Finding

STYLES = st.sampled_from([None, "none", "dim", "failed", "healthy", "notice", "unknown", "bold underline"])
CELLS = st.builds(cell, st.text("ab [/]:", max_size=14), STYLES)
FILLED = CELLS.filter(lambda each: each.plain)
SENTENCES = st.lists(st.text("ab-.", min_size=1, max_size=9), max_size=20).map(" ".join)
HEADINGS = st.lists(st.sampled_from(["GPU", "NAME", "SLURM JOB"]), min_size=3, max_size=3)
ROWS = st.lists(st.tuples(FILLED, CELLS, CELLS), min_size=1, max_size=3)
WIDTHS = st.integers(10, 60).map(str)
FINDING = Finding(
    cause="gpu_lost",
    blame="hardware",
    severity="critical",
    summary="it fell off the bus while a job ran",
    evidence=("Xid 79", "link down"),
    advice="Reseat the well-worn riser.",
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@contextlib.contextmanager
def screen(*, is_terminal, **variables):
    output = io.StringIO()
    output.isatty = lambda: is_terminal
    with mock.patch.dict(os.environ, {"TERM": "xterm", **variables}, clear=True):  # noqa: SIM117
        with contextlib.redirect_stdout(output):
            yield output


def without_styles(output):
    return re.sub(r"\x1b\[[0-9;]*m", "", output.getvalue())


@seeded
@given(st.lists(CELLS, max_size=4), WIDTHS)
def test_a_line_in_a_pipe_is_its_text_whatever_the_width(cells, width):
    with screen(is_terminal=False, COLUMNS=width) as output:
        Terminal().line(*cells)
    assert output.getvalue() == " ".join(each.plain for each in cells) + "\n"


@seeded
@given(HEADINGS, ROWS, WIDTHS)
def test_a_table_is_aligned_alike_in_a_pipe_and_on_a_terminal_that_it_fits(headings, rows, width):
    texts = [headings, *([each.plain for each in row] for row in rows)]
    columns = [column for column in zip(*texts, strict=True) if any(column[1:])]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    lines = ["  ".join(row) for row in zip(*padded, strict=True)]
    expected = ["", *(line.rstrip() for line in lines), ""]
    with screen(is_terminal=False, COLUMNS=width) as pipe:
        Terminal().table(headings, rows)
    with screen(is_terminal=True, COLUMNS=str(len(lines[0]))) as terminal:
        Terminal().table(headings, rows)
    assert pipe.getvalue().split("\n") == expected
    assert without_styles(terminal).split("\n") == expected


@seeded
@given(SENTENCES, st.integers(21, 60))
def test_a_finding_is_wrapped_between_words_on_a_terminal_and_never_in_a_pipe(summary, width):
    found = Finding(cause="x", blame="workload", severity="notice", summary=summary, advice="Wait.")
    with screen(is_terminal=False, COLUMNS=str(width)) as pipe:
        Terminal().finding(found, "NOTICE")
    with screen(is_terminal=True, COLUMNS=str(width)) as terminal:
        Terminal().finding(found, "NOTICE")
    what = f"  What   {summary}".rstrip()
    assert pipe.getvalue() == f"\nNOTICE x\n{what}\n  Whose  the job\n  To do  Wait.\n"
    assert without_styles(terminal).split() == pipe.getvalue().split()
    assert max(map(len, without_styles(terminal).split("\n"))) <= width


def test_a_finding_wraps_under_its_text_and_names_its_evidence_once():
    with screen(is_terminal=True, COLUMNS="32") as output:
        Terminal().finding(FINDING, "CRITICAL", ["host"])
    assert without_styles(output).split("\n") == [
        "",
        "CRITICAL gpu_lost (host)",
        "  What      it fell off the bus",
        "            while a job ran",
        "  Whose     the hardware",
        "  Evidence  Xid 79",
        "            link down",
        "  To do     Reseat the well-worn",
        "            riser.",
        "",
    ]
    assert "\x1b[1;31mCRITICAL\x1b[0m \x1b[1mgpu_lost\x1b[0m (host)" in output.getvalue()
    assert re.search(r"\x1b\[2mWhose *\x1b\[0m *the hardware", output.getvalue())


def test_a_table_that_is_too_wide_wraps_every_column_but_the_gpus():
    with screen(is_terminal=True, COLUMNS="24") as output:
        Terminal().table(("GPU", "NOTE"), [("0000:01:00.0", "waits for a job to end")])
    assert without_styles(output).split("\n") == [
        "",
        "GPU           NOTE",
        "0000:01:00.0  waits for",
        "              a job to",
        "              end",
        "",
    ]


@pytest.mark.parametrize(
    ("style", "codes", "codes_without_colour"),
    [
        (None, "", ""),
        ("none", "", ""),
        ("dim", "2", "2"),
        ("failed", "1;31", "1"),
        ("healthy", "32", ""),
        ("degraded", "33", ""),
        ("unknown", "35", ""),
        ("notice", "36", ""),
        ("bold underline", "1;4", "1;4"),
    ],
)
def test_a_style_reaches_the_terminal_and_no_color_takes_only_its_colour(style, codes, codes_without_colour):
    for variables, wanted in (({}, codes), ({"NO_COLOR": "1"}, codes_without_colour)):
        with screen(is_terminal=True, **variables) as output:
            Terminal().line(cell("[/b]", style))
            Terminal().table(("NAME",), [(cell("[/b]", style),)])
        text = f"\x1b[{wanted}m[/b]\x1b[0m" if wanted else "[/b]"
        assert output.getvalue() == f"{text}\n\n\x1b[1mNAME\x1b[0m\n{text}\n"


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


def test_a_closed_pipe_exits_as_unknown_and_not_as_degraded(lab):
    reader, writer = os.pipe()
    os.close(reader)
    process = lab.start("events", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 3)


@pytest.mark.parametrize(
    ("words", "needs_rich"),
    [
        (["--help"], False),
        (["selftest", "--help"], False),
        (["events", "--json"], False),
        (["snapshot", "--list", "--json"], False),
        (["events"], True),
    ],
)
def test_rich_is_imported_only_to_print_for_people(lab, words, needs_rich):
    lab.save()
    argv = [sys.executable, "-X", "importtime", "-m", "gpuwatchd", *words, "--config", lab.config]
    done = subprocess.run(argv, env=lab.variables, capture_output=True, text=True, check=True)
    assert bool(re.search(r"\| +rich$", done.stderr, re.MULTILINE)) == needs_rich


def test_an_age_takes_the_largest_unit_of_which_it_has_two():
    seconds = (-1, 119, 120, 7199, 7200, 3 * 86400)
    assert list(map(age, seconds)) == ["0 s", "119 s", "2 min", "120 min", "2 h", "3 d"]
    assert list(map(terse_age, seconds)) == ["0s", "119s", "2m", "120m", "2h", "3d"]
