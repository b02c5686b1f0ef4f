"""`/metrics`, in Prometheus's text format or, with exemplars, in OpenMetrics."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import Exemplar, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from obsray.aggregator.metrics.family import Reading, Series


def render(readings: Sequence[Reading], accept: str) -> tuple[bytes, str]:
    """The body and its content type, for a request's `Accept` header."""
    encode, content_type = choose_encoder(accept)
    registry = CollectorRegistry()
    registry.register(_Readings(readings))
    return encode(registry), content_type


class _Readings(Collector):
    """Hands one scrape's readings to Prometheus's client library."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = sorted((it for it in readings if it.series), key=lambda it: it.description.name)

    def collect(self) -> Iterator[Metric]:
        names = {reading.description.name for reading in self._readings}
        for description, series, _ in self._readings:
            name, kind = description.name, description.definition.kind
            doc = description.definition.doc or name
            if kind != "counter":
                metric = Metric(name, doc, kind)
            elif (stem := name.removesuffix("_total")) not in names:
                metric = Metric(stem, doc, kind)
            else:  # OpenMetrics names a counter by its stem, which another metric has.
                metric = Metric(name, doc, "unknown")
            for each in series:
                if kind == "histogram":
                    _add_histogram(metric, each, description.definition.buckets)
                else:
                    metric.add_sample(name, dict(each.labels), each.value)
            yield metric


def _add_histogram(metric: Metric, series: Series, bounds: tuple[float, ...]) -> None:
    labels, total = dict(series.labels), 0
    for bucket, bound in enumerate((*bounds, float("inf"))):
        total += series.counts[bucket]
        exemplar = None
        if (kept := series.exemplars.get(bucket)) is not None:
            exemplar = Exemplar(
                {"trace_id": kept.trace_id, "span_id": kept.span_id}, kept.value, kept.time / 1e9
            )
        le: str = floatToGoString(bound)  # type: ignore[no-untyped-call]
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": le}, total, exemplar=exemplar)
    metric.add_sample(f"{metric.name}_count", labels, total)
    metric.add_sample(f"{metric.name}_sum", labels, series.value)
