"""Building a metric family from its series."""

from collections.abc import Iterable, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

Series = Iterable[tuple[Sequence[object], float | None]]


def family(name: str, meaning: str, labels: Sequence[str], series: Series) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    made = kind(f"gpuwatchd_{name}", meaning, labels=labels)
    unique = {
        tuple("" if label is None else str(label) for label in values): value for values, value in series
    }
    for values, value in unique.items():
        if value is not None:
            made.add_metric(values, value)
    return made
