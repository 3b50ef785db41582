"""Metric families, each rendered by prometheus-client at most once in each format."""

import functools
from collections.abc import Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics

# Pairs of label values and a sample's value. A pair whose value is None is left out.
Series = Iterable[tuple[Sequence[object], float | None]]

_END_OF_OPENMETRICS = b"# EOF\n"


class Family:
    """One metric and its series, as a collector for prometheus-client. It does not change."""

    def __init__(self, name: str, meaning: str, labels: Sequence[str], series: Series) -> None:
        self.name = name
        self._meaning = meaning
        self._labels = labels
        # Not the client's own samples, which take several times the memory and are needed only to render.
        self._series = {tuple(map(_label_value, values)): value for values, value in series}
        self._rendered: dict[bool, bytes] = {}

    def collect(self) -> list[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        metric = kind(self.name, self._meaning, labels=self._labels)
        for values, value in self._series.items():
            if value is not None:
                metric.add_metric(values, value)
        return [metric] if metric.samples else []

    def rendered(self, *, openmetrics: bool) -> bytes:
        if openmetrics not in self._rendered:
            text = generate_openmetrics(self) if openmetrics else generate_latest(self)
            self._rendered[openmetrics] = text.removesuffix(_END_OF_OPENMETRICS)
        return self._rendered[openmetrics]


def family(
    name: str, meaning: str, labels: Sequence[str], series: Series, prefix: str = "gpuwatchd_"
) -> Family:
    """A counter if the name ends in `_total`, else a gauge. Of series with equal labels, the last counts."""
    return Family(prefix + name, meaning, labels, series)


def exposition(families: Iterable[Family], *, openmetrics: bool = False) -> bytes:
    """The body of a scrape, in Prometheus' text format or in OpenMetrics."""
    text = b"".join(each.rendered(openmetrics=openmetrics) for each in families)
    return text + _END_OF_OPENMETRICS if openmetrics else text


# The same few GPUs, cases and sensors recur in every family, and so share one string each.
@functools.lru_cache(maxsize=1024, typed=True)
def _label_value(value: object) -> str:
    # A lone surrogate, as from a file name that is not UTF-8, would fail the whole scrape.
    return "" if value is None else str(value).encode(errors="replace").decode()
