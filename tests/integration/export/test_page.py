"""The status page's words and headers. tests/e2e/test_status_page.py shows it in a browser."""

import base64
import hashlib
import re
from html.parser import HTMLParser

import msgspec
from msgspec.structs import replace

from gpuwatchd.export.summary import summarize
from gpuwatchd.export.web.page.document import status_page
from gpuwatchd.model.records import Event, ProbeRecord
from gpuwatchd.model.status import Status
from tests.support.lab import eventually

HOSTILE = '</td></style><script x="`y`">\u202e\x1b[2J&lt;'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, attrs))

    def handle_data(self, data):
        # Line breaks are the templates' own layout, since no value keeps one.
        self.text += re.sub(r"\n\s*", "", data)


def everything(word):
    """A status that fills every section, with `word` wherever text is free."""
    place = {"gpu": word, "environment": word}
    case = {"probe": word, "case": word}
    found = {"cause": word, "blame": "stack", "severity": "warning", "summary": word, "advice": word, **place}
    times = {"since": 0, "last_seen": 0, "source": "probe", "cleared_by": [], "sources": ["probe", "stack"]}
    rates = {
        "flops_per_second_before": 2,
        "flops_per_second_after": 1,
        "workers_before": 8,
        "workers_after": 8,
    }
    speed = {**place, **case, **rates, "shape": {}, "pace": "slower", "ratio": 0.5, "low": 0.48, "high": 0.52}
    compared = {**place, "verdict": "regressed", "summary": word, "compared": 400, "speeds": [speed]}
    results = [
        {**place, "probe": probe, "case": word, "outcome": "wrong_result", "message": word}
        for probe in (word, "old")
    ]
    runs = [
        {
            **place,
            "probe": each["probe"],
            "outcome": "wrong_result",
            "stack": "",
            "results": [each],
            "finished": finished,
        }
        for each, finished in zip(results, (990, 700), strict=True)
    ]
    records = msgspec.convert(runs, list[ProbeRecord])
    faults = [{"cause": word, "summary": word, "since": since} for since in (100, 400)]
    gpu = {"id": word, "vendor": "amd", "name": word, "health": "unknown", "missing_evidence": word}
    stack = [{"key": word, "before": word, "after": None}]
    status = {
        "version": word,
        "host": word,
        "time": 1000,
        "health": "unknown",
        "basis": "probes",
        "notes": [word],
        "gpus": [{**gpu, "recent_faults": faults}],
        "unmanaged": [{"id": word, "vendor": "amd", "name": word, "state_reason": word}],
        "environments": [{"name": word, "torch": word}],
        "findings": [{**found, **times, "evidence": [word], "isolation": word, "silenced": word}],
        "holds": [{"name": word, "by": word, "reason": word, "since": 0, "until": 1600}],
        "silences": [{"cause": word, "case": word, "reason": word, **place}],
        "results": results,
        "comparisons": [{**compared, "stack": stack}, {**compared, "stack": stack, "accepted_by": word}],
        "baselines": [{**place, "taken": 0, "measured": 0, "owes_comparison": True}],
    }
    event = {"time": 0, "kind": "raised", "gpu": word, "cause": word, "finding": found, "by": word}
    return msgspec.convert(status, Status), records, [msgspec.convert(event, Event)]


def reply_of(status, records, events, problem=None):
    return status_page(summarize(status, records), events, problem)


def page_of(word, problem=None):
    return Page(reply_of(*everything(word), problem).body.decode())


def test_no_text_adds_markup():
    plain, hostile = page_of("plain`y`" + "x" * 30, "plain"), page_of(HOSTILE, HOSTILE)
    assert hostile.tags == plain.tags
    assert hostile.text.count("<script") == plain.text.count("plain")
    assert not {"\u202e", "\x1b"} & set(hostile.text)


def test_comparisons_holds_and_the_daemons_own_trouble_are_told():
    text = page_of("w", "the loop has stalled").text
    for words in (
        "This page may be out of date: the loop has stalled.",
        "w: w → none",
        "regressed10 min agoww/w",
        "0.50 times its speed (0.48 to 0.52)Accepted by w.",
        "still to come for w in w",
        "in 10 min",
        "10 s agow 1 wrong_result, 0 passold 1 wrong_result, 0 pass 5 min ago",
        "in 30 days: 2 w; latest 10 min ago",
        "reported by probe, stack",
    ):
        assert words in text
    assert text.count("See gpuwatchd baseline") == 1


def test_a_line_break_in_a_value_becomes_a_space():
    assert "one two: unknown" in page_of("one\ntwo").text
    assert "onetwo" not in page_of("one\ntwo").text


def test_empty_sections_and_columns_are_left_out():
    status, _, _ = everything("w")
    lists = ("gpus", "unmanaged", "findings", "holds", "silences", "results", "comparisons", "baselines")
    source = reply_of(replace(status, **dict.fromkeys(lists, ())), [], []).body.decode()
    assert re.findall("<h2>(.*)</h2>", source) == ["Recent events", "Environments"]
    assert re.findall("<th>(.*?)</th>", source) == ["Name", "torch"]
    assert "No managed GPU" in source
    assert "None yet." in source


def test_long_lists_are_cut_and_the_rest_is_counted():
    status, records, events = everything("w")
    findings = tuple(replace(status.findings[0], cause=f"cause{number}") for number in range(53))
    comparison = replace(status.comparisons[0], stack=status.comparisons[0].stack * 14)
    status = replace(status, findings=findings, comparisons=(comparison,))
    text = Page(reply_of(status, records, events).body.decode()).text
    assert (text.count("What to do"), text.count("w → none")) == (50, 12)
    assert "gpuwatchd status shows 3 more." in text
    assert "and 2 more" in text


def test_the_policy_has_the_hash_of_the_style_as_it_is_served():
    reply = reply_of(*everything("w"))
    style = re.search(b"<style>(.*)</style>", reply.body, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style).digest()).decode()
    assert f"style-src 'sha256-{digest}';" in dict(reply.headers)["Content-Security-Policy"]


def test_the_page_follows_the_state_under_a_strict_policy(resting_lab):
    daemon = resting_lab.daemon()
    client = daemon.connect()
    client.request("GET", "/")
    response = client.getresponse()
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")
    tags = Page(response.read().decode()).tags
    targets = {value for _, attributes in tags for name, value in attributes if name in ("href", "src")}
    assert targets == {"data:,", "metrics", "api/v1/status"}
    assert ("meta", [("http-equiv", "refresh"), ("content", "15")]) in tags
    resting_lab.run("pause", "--name", "riser", "--reason", "fitting a riser")
    # As a hold, and as an event.
    eventually(lambda: daemon.get("/").count("fitting a riser") >= 2)
