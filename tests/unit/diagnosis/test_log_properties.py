"""A log means the same however it was saved, and its findings come from its own lines."""

import json
import re
from collections import Counter
from unittest import mock

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.diagnosis.logs.decoding import BLOCK_BYTES, LINE_BYTES, OVERLAP, blocks
from gpuwatchd.diagnosis.logs.keywords import keywords
from gpuwatchd.diagnosis.logs.patterns import compiled, syntax_error
from gpuwatchd.diagnosis.logs.repeats import Repeats
from gpuwatchd.diagnosis.logs.rules import BUILT_IN, read_rules
from tests.support.strategies import cut, damaged, is_inert, offsets, seeded

ERROR = "Assertion `t >= 0 && t < n_classes` failed."
FILLER = "2026-03-02 10:11:12 step 1 loss 2.5\n"
RULES = [rule for _, rule in read_rules(BUILT_IN) if rule.origin != "probe"]
SAMPLES = [rule.sample.strip() for rule in RULES]
# The shell's "Killed" and the like differ from prose in nothing else.
TOLD_BY_CASE = {rule.cause for rule in RULES if "(?-i" in f"{rule.patterns}{rule.after}{rule.unless}"}
# Kept apart, since neighbours may rightly be rejoined as one wrapped message.
logs = st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=4).map(lambda lines: "\n\n".join(lines) + "\n")


def each_line(change):
    return lambda text: "".join(f"{line and change(line)}\n" for line in text.splitlines())


def as_docker_record(line):
    return json.dumps({"log": f"{line}\n", "stream": "stderr"}, separators=(",", ":"), ensure_ascii=False)


FORMS = {
    "as it is": str,
    "trailing spaces": each_line(lambda line: f"{line}  \t"),
    "indented": each_line(lambda line: f"    {line}"),
    "coloured": each_line(lambda line: "\x1b[1;31m" + line.replace(" ", "\x1b[0m \x1b[33m")),
    "ranked": each_line(lambda line: f"[rank3]: {line}"),
    "journald": each_line(lambda line: f"Mar 02 10:11:12 gpu7 train[4411]: {line}"),
    "docker": each_line(as_docker_record),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0"),
    "html": lambda text: text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
    "no final newline": str.rstrip,
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


@pytest.fixture(scope="module")
def classifier():
    return Classifier()


def explain(classifier, *chunks):
    return classifier.explain([("log", chunks)])


def meaning(diagnosis):
    return [(each.cause, each.role, each.gpu, each.count, each.places) for each in diagnosis.findings]


@seeded(300)
@given(
    logs, st.sampled_from(sorted(FORMS)), st.sampled_from(["\n", "\r\n"]), st.sampled_from(ENCODINGS), offsets
)
def test_a_log_saved_another_way_means_the_same(classifier, log, form, ending, encoding, cuts):
    saved = FORMS[form](log).replace("\n", ending).encode(encoding)
    assert meaning(explain(classifier, *cut(saved, cuts))) == meaning(explain(classifier, log.encode()))


@seeded(60)
@given(st.sampled_from(SAMPLES), st.sampled_from([str.upper, str.lower]))
def test_letter_case_does_not_change_the_cause(classifier, log, change):
    found = explain(classifier, log.encode())
    assume(not TOLD_BY_CASE & {each.cause for each in found.findings})
    assert meaning(explain(classifier, change(log).encode())) == meaning(found)


@seeded(100)
@given(
    st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 999), st.sampled_from("0139")), max_size=6)
)
@example("amdgpu 0000:43:00.0: amdgpu: XGMI PCS CRCErr detected", [(6, "3")])
def test_remembering_repeats_changes_no_answer(classifier, sample, changes):
    digits = [found.start() for found in re.finditer(r"\d", sample)]
    assume(digits)
    spots = ((digits[number % len(digits)], digit) for number, digit in changes)
    lines = [sample[:spot] + digit + sample[spot + 1 :] for spot, digit in spots]
    log = "\n\n".join([*lines, sample, *lines]).encode()
    with mock.patch.object(Repeats, "learn"):
        one_by_one = explain(classifier, log)
    assert explain(classifier, log) == one_by_one


@seeded(12)
@given(logs, st.integers(0, 300), st.sampled_from(["\n", "\r\n"]))
def test_a_blocks_edge_may_fall_anywhere(classifier, log, inside, ending):
    def placed(size):
        lines = (FILLER * 2 + "x" * (size % 100) + "\n" + ("y" * 98 + "\n") * (size // 100)).encode()
        found = explain(classifier, lines + b"\n" + log.replace("\n", ending).encode())
        return [each[:4] for each in meaning(found)]

    lines_before = BLOCK_BYTES - 2 * len(FILLER) - inside
    assert placed(lines_before * 100 // 99) == placed(0)


@seeded(40)
@given(
    st.integers(0, 3 * LINE_BYTES), st.sampled_from(["x", "ab ", "\u00e9 ", "\x1b[0m "]), st.integers(0, 3)
)
def test_a_message_anywhere_in_a_long_line_is_found_once(classifier, before, filler, lines):
    log = "\n" * lines + filler * (before // len(filler)) + f" {ERROR} " + filler * 3000
    root = explain(classifier, log.encode()).root
    assert (root.cause, root.count, root.places) == ("label_out_of_range", 1, (f"log:{lines + 1}",))


@seeded(15)
@given(
    st.lists(
        st.tuples(st.sampled_from([13, 31, 48, 79]), st.integers(1, 3), st.integers(1, 3000)), max_size=5
    )
)
def test_a_storm_is_counted_exactly(classifier, bursts):
    lines, expected = [], Counter()
    for code, bus, count in bursts:
        lines += (
            f"[{n:6}.5] NVRM: Xid (PCI:0000:0{bus}:00): {code}, pid={n}, name=a\n" for n in range(count)
        )
        expected[f"0000:0{bus}:00.0"] += count
    counted = Counter()
    for found in explain(classifier, "".join(lines).encode()).findings:
        counted[found.gpu] += found.count
    assert counted == expected


PIECES = [b"\x1b]0;x\a", b"\x1b[", b"\r", b"\n", b"\0", b"\xff\xfe", b'":\\n', "\u202e".encode(), b"9" * 5000]
damaged_logs = logs.flatmap(lambda log: damaged(log.encode(), PIECES))


@seeded(150)
@given(damaged_logs)
def test_findings_are_short_inert_and_placed_on_real_lines(classifier, log):
    diagnosis = explain(classifier, log)
    assert diagnosis.root in (None, *diagnosis.findings[:1])
    for found in diagnosis.findings:
        assert all(is_inert(text) for text in (found.summary, found.advice, *found.evidence))
        assert all(len(line) <= 502 for line in found.evidence)
        assert len(found.places) == len(found.evidence) <= 5
        assert all(1 <= int(place.partition(":")[2]) <= log.count(b"\n") + 1 for place in found.places)
        assert found.severity != "critical" or found.blame in ("hardware", "driver")


@seeded(60)
@given(damaged_logs, offsets)
def test_decoding_gives_whole_bounded_lines_whatever_the_chunks(log, cuts):
    text = b"".join(blocks([log]))
    assert b"".join(blocks(cut(log, cuts))) == text
    assert text.endswith(b"\n")
    assert max(map(len, text.split(b"\n"))) <= LINE_BYTES + OVERLAP + 2


@seeded(60)
@given(st.sampled_from(SAMPLES), st.integers(0, 60))
def test_a_process_named_after_an_error_is_not_believed(classifier, sample, start):
    name = re.sub(r"\s", " ", sample)[start : start + 15]
    assert classifier.match_kernel(f"{name}[4411]: segfault at 0 ip 00007f sp 00007ffd error 4") is None


ATOMS = [*"abcABC.", r"\.", r"\d", r"\b", "[ab]", "[^a]", r"\x61", r"\Qab\E", r"\Q\E", "(?i)", "^", "{", "]"]
REPEATS = ["", "", "", "?", "*", "+", "{2}", "{0,2}", "{,2}", "+?"]


def sequences(atoms):
    pieces = st.tuples(atoms, st.sampled_from(REPEATS)).map("".join)
    return st.lists(pieces, min_size=1, max_size=4).map("".join)


plain = sequences(st.sampled_from(ATOMS))
groups = st.lists(plain, min_size=1, max_size=2).map(lambda branches: f"({'|'.join(branches)})")


@seeded(200)
@given(sequences(st.sampled_from(ATOMS) | groups), st.lists(st.text("abcA1.{ ", max_size=6), max_size=8))
@example(r"abc\Q\E?", ["ab"])
@example("abc(?i)*", ["ab"])
@example(r"a?\Q\E?", [""])
def test_no_line_that_a_pattern_matches_lacks_its_keywords(pattern, lines):
    assume(not syntax_error(pattern))
    for line in lines:
        if compiled(pattern).search(line.encode()):
            assert any(keyword in line.lower() for keyword in keywords(pattern))
