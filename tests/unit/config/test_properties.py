"""A configuration or rules file is read as it was meant, or refused with its cause."""

import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.config.settings import Settings
from gpuwatchd.config.toml_file import read_toml
from gpuwatchd.diagnosis.logs.matcher import Matcher
from gpuwatchd.diagnosis.logs.validation import checked_rules
from gpuwatchd.model.errors import UsageError
from tests.support.strategies import damaged, mutate, mutations, seeded, texts

SAMPLE = """# The lab's settings
listen = "127.0.0.1:9"
exclude = ["0000:1a:00.0"]
[probes]
interval = "90s"
jitter = 0.25
full = false
[logs]
jobs = ["logs/*.out"]
[[environment]]
name = "läb"
python = "venv/bin/python"
env = { THREADS = 4 }
[[probe]]
name = "ours"
model = "./bert"
dtype = "bf16"
"""
DOCUMENT = {
    "listen": "127.0.0.1:9",
    "state_dir": "state",
    "probes": {"interval": "90s", "jitter": 0.25, "parallel": 2},
    "logs": {"jobs": ["*.out"], "rules_dir": "rules"},
    "environment": [{"name": "a", "command": ["docker", "python"], "env": {"A": "1"}, "user": "ada"}],
    "probe": [{"name": "ours", "script": "a.py", "dtype": "bf16", "environments": ["a"]}],
    "silence": [{"cause": "crashed", "reason": "known"}],
}
RULE = {"id": "quota", "cause": "disk_full", "patterns": ["over quota"], "sample": "ost3 over quota"}
RULE |= {"unless": "test", "detail": r"ost\d", "weight": "error", "echo_of": ["host"]}


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_toml(key)} = {as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return "2026-03-02" if value is None else json.dumps(value, ensure_ascii=False)


def toml_file(document):
    return "".join(f"{as_toml(key)} = {as_toml(value)}\n" for key, value in document.items()).encode()


@pytest.fixture
def saved(tmp_path):
    def saved(data):
        (tmp_path / "file.toml").write_bytes(data)
        return tmp_path / "file.toml"

    return saved


def refusal(load):
    try:
        load()
    except UsageError as error:
        return str(error)
    return None


blanks = st.sampled_from(["", " ", "\t", "   "])


@seeded(60)
@given(
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n"]),
    st.sampled_from([("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]),
    st.tuples(blanks, blanks, blanks),
    st.sampled_from("\"'"),
    st.sampled_from(["", "\x1a"]),
)
def test_a_file_saved_another_way_is_the_same(saved, ending, encoding, spaces, quote, end):
    lines = (
        spaces[0] + line.replace(" = ", f"{spaces[1]}={spaces[1]}") + spaces[2] for line in SAMPLE.split("\n")
    )
    text = encoding[0] + ending.join(lines).replace('"', quote) + end
    assert read_toml(saved(text.encode(encoding[1])), Settings) == read_toml(saved(SAMPLE.encode()), Settings)


@seeded(30)
@given(
    st.sampled_from(["listen", "probes", "interval", "environment", "python", "dtype", "bf16"]),
    st.sampled_from([str.upper, str.title]),
)
def test_a_word_in_another_case_is_answered_with_the_right_one(saved, word, change):
    path = saved(re.sub(rf"\b{word}\b", change(word), SAMPLE, count=1).encode())
    assert f"did you mean {word!r}?" in refusal(lambda: read_toml(path, Settings))


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("```toml\nlisten = ':1'\n```", "Markdown fence"),
        ("; a comment", "start a comment with #"),
        ("listen: ':1'", "= in place of the colon"),
        ("[probes]\nfull = True", "true or false, in lower case"),
        ("[probes]\nfull = no # off", "true or false, in lower case"),
        ("[probes]\njitter = 0,25", "decimal point"),
        ("[probes]\njitter = 0.75", "probes.jitter is out of range; make it at most 0.5"),
        ("[probes]\n[logs]\n[probes]", "already defined"),
        ("listen = ':1'\nlisten = ':2'\n", "already defined"),
        ('state_dir = "a\\state"', "single quotes"),
        ("exclude = ['a',\n", "close the last quote or bracket"),
        ("[probes]\nlisten = ':1'", "move it above the first [table]"),
        ("['line 99']\n['line 99']", "already defined"),
        ("'a` - at `$.b' = 1", "unknown key"),
    ],
)
def test_a_common_slip_gets_its_own_fix(saved, text, fix):
    assert fix in refusal(lambda: read_toml(saved(text.encode()), Settings))


@seeded(150)
@given(damaged(SAMPLE.encode(), [b'"', b"[", b"\n", b"\\", b"=", b"\xe9", b"9" * 5000, b"[[environment]]"]))
def test_a_damaged_file_loads_or_is_refused_by_name(saved, data):
    path = saved(data)
    message = refusal(lambda: read_toml(path, Settings))
    assert message is None or (message.startswith(str(path)) and "; " in message)


@seeded(200)
@given(mutations())
def test_any_values_load_as_written_or_are_refused(saved, changes):
    document = mutate(json.loads(json.dumps(DOCUMENT)), changes)
    overrides = Overrides(config=str(saved(toml_file(document))))
    if refusal(lambda: load_configuration(overrides)) is None:
        probes, written = load_configuration(overrides).settings.probes, document.get("probes", {})
        assert (probes.parallel, probes.jitter) == (written.get("parallel", 4), written.get("jitter", 0.1))
        assert 0.001 <= probes.interval <= 3650 * 86400


@seeded()
@given(mutations(texts | st.sampled_from(["(", "a|", "(" * 900 + "over quota" + ")" * 900, "", 3, [], {}])))
@example([(3, "set", "(" * 900 + "over quota" + ")" * 900)])
def test_a_site_rule_is_refused_by_its_file_or_can_be_matched(saved, changes):
    path = saved(toml_file({"rule": [mutate(json.loads(json.dumps(RULE)), changes)]}))
    if message := refusal(lambda: checked_rules(path.parent)):
        assert message.startswith(str(path))
    else:
        (rule,) = checked_rules(path.parent)
        assert Matcher([rule]).hits(b"") == []
        assert Matcher([rule]).hits(rule.sample.encode())


@seeded()
@given(st.integers(1, 3650 * 86_400_000))
def test_a_duration_is_read_back_as_it_is_printed(milliseconds):
    assert round(Duration.parse(str(Duration(milliseconds / 1000))) * 1000) == milliseconds


@seeded(60)
@given(st.tuples(*[st.integers(0, 99)] * 3, st.integers(1, 999)), blanks, st.sampled_from([str, str.upper]))
def test_the_terms_of_a_duration_add_up(terms, blank, change):
    text = blank.join(
        f"{count}{blank}{unit}" for count, unit in zip(terms, ("h", "m", "s", "ms"), strict=True)
    )
    assert Duration.parse(change(text)) == pytest.approx(
        terms[0] * 3600 + terms[1] * 60 + terms[2] + terms[3] / 1000
    )
