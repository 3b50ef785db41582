"""A metric family in Prometheus' text format.

The bytes are those that prometheus-client gives. That library would cost the daemon 3 MiB, and most of its
CPU between rounds.
"""

import functools
import math
from collections.abc import Iterable, Sequence

# Each has the values of its labels, and its own. One without a value is left out.
Series = Iterable[tuple[Sequence[object], float | None]]

_NOT_FINITE = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}
# From here on Go writes an exponent, and from there on Python does too.
_GO_EXPONENT, _PYTHON_EXPONENT = 1e6, 1e16


def family(name: str, meaning: str, labels: Sequence[str], series: Series, prefix: str = "gpuwatchd_") -> str:
    """Empty if it has no series. Of several with the same labels, the last counts."""
    name = prefix + name
    pairs = ",".join(f'{label}="{{{labels.index(label)}}}"' for label in sorted(labels))
    series_name = (name + "{{" + pairs + "}}" if labels else name).format
    unique = {series_name(*map(_label_value, values)): value for values, value in series}
    lines = "".join([f"{key} {_number(value)}\n" for key, value in unique.items() if value is not None])
    kind = "counter" if name.endswith("_total") else "gauge"
    return lines and f"# HELP {name} {_escaped(meaning)}\n# TYPE {name} {kind}\n{lines}"


def exposition(families: Iterable[str]) -> bytes:
    return "".join(families).encode(errors="replace")


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


# The same few GPUs, sensors and kinds come again in every family of every sample.
@functools.lru_cache(maxsize=512, typed=True)
def _label_value(value: object) -> str:
    return "" if value is None else _escaped(str(value)).replace('"', r"\"")


def _number(value: float) -> str:
    text = repr(float(value))
    if not math.isfinite(value):
        return _NOT_FINITE[text]
    if not _GO_EXPONENT <= float(value) < _PYTHON_EXPONENT:
        return text
    whole, _, fraction = text.partition(".")
    return f"{whole[0]}.{whole[1:]}{fraction}".rstrip("0").rstrip(".") + f"e+{len(whole) - 1:02d}"
