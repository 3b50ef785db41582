"""What the property tests share."""

from itertools import pairwise

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from gpuwatchd.model.text import printable


def seeded(examples=100):
    """The same examples on every run, and no verdict that depends on the machine's speed."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def is_inert(text):
    return printable(text, len(text) + 1) == text.strip()


def cut(data, offsets):
    edges = sorted(offset % (len(data) + 1) for offset in offsets)
    return [data[start:end] for start, end in pairwise([0, *edges, len(data)])]


offsets = st.lists(st.integers(0, 1 << 20), max_size=8)
AWKWARD_TEXTS = ("", " ", "\x1b[2J", "\0", "a\nb", "\u202e", "\u0663", "9" * 5000, "%s{0}", "`", "../..")
texts = st.sampled_from(AWKWARD_TEXTS) | st.text(max_size=12)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([0, -1, 2**63, 10**400, 0.0, -1.0, 5e-324, 1.7e308]),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    texts,
)
json_values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=2)


def places(document):
    """Each container in a JSON document, with each of its keys."""
    for key in list(document) if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places(document[key])


def mutate(document, changes):
    """Apply `changes`, from `mutations`, in place."""
    for number, action, value in changes:
        if not (found := list(places(document))):
            break
        container, key = found[number % len(found)]
        if action == "remove":
            del container[key]
        elif action == "rename" and isinstance(container, dict):
            container[str(value)] = container.pop(key)
        else:
            container[key] = value
    return document


def mutations(values=json_values):
    actions = st.sampled_from(["set", "set", "set", "remove", "rename"])
    return st.lists(st.tuples(st.integers(0, 9999), actions, values), min_size=1, max_size=3)


@st.composite
def damaged(draw, data, pieces):
    """`data` with a few stretches replaced by one of `pieces` or by any bytes."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        piece = draw(st.sampled_from(pieces) | st.binary(max_size=3))
        data = data[:start] + piece + data[start + draw(st.integers(0, 6)) :]
    return data
