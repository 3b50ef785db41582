"""The names in a PromQL expression. The real parser judges its syntax, in tests/e2e."""

import re

_METRIC = r"[a-z_:]*gpuwatchd_[\w:]+"
_MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')
_GROUPING = re.compile(r"\b(?:by|without|on|ignoring|group_left|group_right) \(([\w, ]*)\)")


def metrics(expression):
    return set(re.findall(_METRIC, expression))


def matchers(expression):
    """Each as (metric, label, operator, value)."""
    selectors = re.findall(rf"({_METRIC})\{{([^}}]*)\}}", expression)
    return [(metric, *matcher) for metric, inside in selectors for matcher in _MATCHER.findall(inside)]


def grouping_labels(expression):
    return {label for labels in _GROUPING.findall(expression) for label in re.findall(r"\w+", labels)}


def added_labels(expression):
    return set(re.findall(r'label_replace\([^"]*"(\w+)"', expression))
