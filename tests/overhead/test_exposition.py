"""The daemon's own rendering of metrics, beside the official client's."""

from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from gpuwatchd.daemon.families import exposition, family

TEXTS = st.text(st.sampled_from('\\"\n{}0=, né') | st.characters(codec="utf-8"), max_size=6)
NUMBERS = st.floats() | st.integers(-(2**64), 2**64) | st.booleans() | st.floats(1e5, 1e17)


def official(name, meaning, labels, series):
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    made = kind(f"gpuwatchd_{name}", meaning, labels=labels)
    for values, value in series:
        made.add_metric(values, value)
    return generate_latest(SimpleNamespace(collect=lambda: [made]))


def exponents_aside(text):
    """Older clients write an exponent of ten or more as e+010."""
    return text.replace(b"e+01", b"e+1")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.sampled_from(["watts", "errors_total"]),
    TEXTS,
    st.dictionaries(st.tuples(TEXTS, TEXTS), NUMBERS, min_size=1, max_size=4),
)
@example("watts", "", {("a", ""): 1e6, ("b", ""): 999_999.5, ("c", ""): 1e16, ("d", ""): 10**16 - 1})
def test_the_bytes_are_those_of_the_official_client(name, meaning, series):
    arguments = (name, meaning, ("gpu", "case"), series.items())
    assert exponents_aside(exposition([family(*arguments)])) == exponents_aside(official(*arguments))


def test_a_family_without_labels_has_no_braces():
    arguments = ("up", "Up.", (), [((), 80 << 20)])
    assert exposition([family(*arguments)]) == official(*arguments)


def test_a_family_without_values_is_left_out():
    assert family("watts", "Power.", ["gpu"], [(["a"], None)]) == ""


def test_no_series_comes_twice_and_no_label_spoils_the_scrape():
    series = [([None], 1), ([""], 2), (["\udc80"], 3)]
    [parsed] = text_string_to_metric_families(exposition([family("x", "X.", ["gpu"], series)]).decode())
    assert [(sample.labels["gpu"], sample.value) for sample in parsed.samples] == [("", 2), ("?", 3)]
