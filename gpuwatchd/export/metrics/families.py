"""Metric families, each rendered by prometheus-client at most once in each format."""

from collections.abc import Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics

# Pairs of label values and a sample's value. A pair whose value is None is left out.
Series = Iterable[tuple[Sequence[object], float | None]]

_END_OF_OPENMETRICS = b"# EOF\n"


class Family:
    """One immutable metric with its series, which acts as a collector for prometheus-client."""

    def __init__(self, name: str, metric: Metric) -> None:
        self.name = name
        self._metric = metric
        self._rendered: dict[bool, bytes] = {}

    def collect(self) -> list[Metric]:
        return [self._metric] if self._metric.samples else []

    def rendered(self, *, openmetrics: bool) -> bytes:
        if openmetrics not in self._rendered:
            text = generate_openmetrics(self) if openmetrics else generate_latest(self)
            self._rendered[openmetrics] = text.removesuffix(_END_OF_OPENMETRICS)
        return self._rendered[openmetrics]


def family(
    name: str, meaning: str, labels: Sequence[str], series: Series, prefix: str = "gpuwatchd_"
) -> Family:
    """A counter if the name ends in `_total`, else a gauge. Of series with equal labels, the last counts."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(prefix + name, meaning, labels=labels)
    for values, value in {tuple(map(_label_value, values)): value for values, value in series}.items():
        if value is not None:
            metric.add_metric(values, value)
    return Family(prefix + name, metric)


def exposition(families: Iterable[Family], *, openmetrics: bool = False) -> bytes:
    """The body of a scrape, in Prometheus' text format or in OpenMetrics."""
    text = b"".join(each.rendered(openmetrics=openmetrics) for each in families)
    return text + _END_OF_OPENMETRICS if openmetrics else text


def _label_value(value: object) -> str:
    # A lone surrogate, as from a file name that is not UTF-8, would fail the whole scrape.
    return "" if value is None else str(value).encode(errors="replace").decode()
