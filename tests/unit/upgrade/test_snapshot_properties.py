"""Any document is refused, or can be shown and compared in every format with its text staying text."""

import contextlib
import io
import json
import re
from argparse import Namespace
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gpuwatchd.cli.commands.snapshot import print_snapshot
from gpuwatchd.cli.comparison_report import present_comparison
from gpuwatchd.model.errors import UsageError
from gpuwatchd.upgrade.comparison import compare
from gpuwatchd.upgrade.documents import decode_snapshot, encode_snapshot
from tests.support.strategies import AWKWARD_TEXTS, is_inert, mutate, mutations, places, seeded

GPU = "0000:63:00.0"
MARKUP = (
    '"><blink onload=x>',
    "</td></svg><blink>",
    "[a](//b) ![c](d) *e* _f_",
    "`` ` | <blink>\n# g",
    "\x1b]0;title\a\x9b2J",
    "[/bold][link=x]",
    "{{ 6 * 7 }}",
)
EXTREMES = {
    str: MARKUP + AWKWARD_TEXTS,
    int: (0, -1, 1, 2**63 - 1, 10**400),
    float: (0.0, -1.0, 5e-324, 1e-12, 1e6, 1e11, 1.7e308, -1.7e308),
}


def document(slowdown=1.0):
    def result(probe, case, outcome="pass", **more):
        place = {"gpu": GPU, "environment": "lab", "probe": probe, "case": case, "outcome": outcome}
        return place | {"shape": {"m": 256}, "seed": 1} | more

    error = {"tensor": "dq", "max_error": 0.01 * slowdown**4, "error_bound": 0.1, "error_ratio": 0.1}
    seconds = [slowdown * (0.01 + worker / 1e5) for worker in range(8)]
    worker = {
        "time": 1.7e9,
        "clocks_hertz": {"core": 1.7e9},
        "celsius": 61.0,
        "throttle_reasons": ["thermal"],
    }
    run = {
        "gpu": GPU,
        "environment": "lab",
        "results": [
            result("gemm", "throughput-fp16"),
            result("attention", "causal", backend="flash", peak_memory_bytes=int(slowdown * 2**28), **error),
            result("attention", "padded", "skipped", message="the flash backend does not take masks"),
            result("decoder", "bf16", "crash", cause="crashed", message="SIGABRT", repeated=True),
        ],
        "timings": [result("gemm", "throughput-fp16", seconds=seconds, flops_per_second=1e14)],
        "workers": [worker | {"control_seconds": 0.5}],
    }
    finding = {"cause": "gfx_override", "blame": "stack", "severity": "notice", "source": "stack", "gpu": GPU}
    return {
        "format": "gpuwatchd-snapshot",
        "version": 1,
        "name": "before",
        "host": "gpu7",
        "taken": 1.7e9,
        "gpuwatchd": "1.0",
        "probes": ["gemm", "attention", "decoder"],
        "stack": {"kernel": "6.8"},
        "environments": {"lab": {"torch": "2.6.0"}},
        "gpus": [
            {"id": GPU, "vendor": "amd", "name": "MI210", "uuid": "GPU-1", "stack": {"driver": "6.8.5"}}
        ],
        "findings": [finding | {"summary": "it is set", "evidence": ["11.0.0"], "advice": "Unset it."}],
        "runs": [run],
    }


def decoded(content):
    return decode_snapshot(json.dumps(content).encode(), "file")


def printed(show):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(stream):
        show()
    return stream.buffer.getvalue().decode()


def report(comparison, **form):
    arguments = Namespace(**{"json": False, "markdown": None, "html": None} | form)
    return printed(lambda: present_comparison(comparison, arguments))


def markup_of(html):
    """The elements of a page, and each one's attributes."""
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *(name for name, _ in attributes)])
    parser.feed(html)
    return found


def check(snapshot):
    assert decode_snapshot(encode_snapshot(snapshot), "file") == snapshot
    texts = [printed(lambda: print_snapshot(snapshot, whole=True))]
    slower = decoded(document(slowdown=2.0))
    for pair in ((snapshot, slower), (slower, snapshot)):
        comparison = compare(*pair, 0.05)
        assert json.loads(report(comparison, json=True))["verdict"] == comparison.verdict
        html, markdown = report(comparison, html="-"), report(comparison, markdown="-")
        assert markup_of(html).isdisjoint({"blink", "onload", "script"})
        pasted = MarkdownIt().enable("table").render(markdown)
        assert markup_of(pasted) <= {
            "h2",
            "h3",
            "p",
            "ul",
            "li",
            "code",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        texts += [html, markdown, report(comparison)]
    assert all(is_inert(line) for text in texts for line in text.split("\n"))
    itself = compare(snapshot, snapshot, 0.05)
    assert (itself.changes, itself.stack) == ((), ())


def check_unless_refused(content):
    try:
        snapshot = decoded(content)
    except UsageError:
        return
    check(snapshot)


@st.composite
def extreme_documents(draw):
    """Values of the right type, so that most get past the reader."""
    content = document()
    leaves = [(holder, key) for holder, key in places(content) if type(holder[key]) in EXTREMES]
    for holder, key in draw(st.lists(st.sampled_from(leaves), min_size=1, max_size=3)):
        holder[key] = draw(st.sampled_from(EXTREMES[type(holder[key])]))
    return content


def test_the_sample_reaches_each_kind_of_measurement():
    comparison = compare(decoded(document()), decoded(document(slowdown=2.0)), 0.05)
    assert {change.kind for change in comparison.changes} == {"slower", "less_accurate", "more_memory"}


@seeded(30)
@given(extreme_documents())
def test_extreme_values(content):
    check_unless_refused(content)


@seeded(40)
@given(mutations())
def test_a_changed_structure(changes):
    check_unless_refused(mutate(document(), changes))


@pytest.mark.parametrize("markup", MARKUP)
def test_markup_in_every_name_and_message(markup):
    words = rf'"({GPU}|lab|before|gpu7|kernel|2\.6\.0|MI210|causal|SIGABRT|crashed|thermal|it is set|gemm)"'
    text = re.sub(words, lambda word: json.dumps(word[1] + markup), json.dumps(document()))
    check(decode_snapshot(text.encode(), "file"))


@seeded(20)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]), st.sampled_from(["\n", "\r\n"])
)
def test_a_file_saved_another_way_is_the_same(encoding, ending):
    snapshot = decoded(document() | {"name": "f\u00fcr"})
    saved = encode_snapshot(snapshot).decode().replace("\n", ending).encode(encoding)
    assert decode_snapshot(saved, "file") == snapshot


@seeded()
@given(st.data())
def test_a_file_cut_anywhere_is_called_truncated(data):
    whole = encode_snapshot(decoded(document())).rstrip()
    part = whole[: data.draw(st.integers(0, len(whole) - 1))]
    # Just after a decimal point, the decoder sees a bad number before it sees the end.
    with pytest.raises(UsageError, match="truncated"):
        decode_snapshot(part, "file")
