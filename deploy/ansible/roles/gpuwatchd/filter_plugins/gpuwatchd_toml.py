"""Writes variables as TOML. Ansible has no such filter, and a controller need not have a TOML library."""

import json
import re
from collections.abc import Mapping, Sequence


def to_toml(settings):
    """A null leaves its key out, so that a host can undo what its group sets."""
    plain, tables = {}, []
    for key, value in _given(settings):
        if isinstance(value, Mapping):
            tables.append(f"\n[{_key(key)}]\n{_lines(value)}")
        elif _is_list(value) and value and all(isinstance(each, Mapping) for each in value):
            tables += (f"\n[[{_key(key)}]]\n{_lines(each)}" for each in value)
        else:
            plain[key] = value
    return _lines(plain) + "".join(tables)


def _given(table):
    return [(key, value) for key, value in table.items() if value is not None]


def _lines(table):
    return "".join(f"{_key(key)} = {_value(value)}\n" for key, value in _given(table))


def _key(key):
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", str(key)) else _value(str(key))


def _is_list(value):
    return isinstance(value, Sequence) and not isinstance(value, str)


def _value(value):
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(each)}" for key, each in _given(value)) + " }"
    if _is_list(value):
        return "[" + ", ".join(map(_value, value)) + "]"
    # TOML's scalars are JSON's, except that DEL must be escaped.
    scalar = value if isinstance(value, (bool, int, float)) else str(value)
    return json.dumps(scalar, ensure_ascii=False).replace("\x7f", "\\u007f")


class FilterModule:
    def filters(self):
        return {"gpuwatchd_toml": to_toml}
