"""The cluster's metrics as one cumulative OTLP request."""

import contextlib
from collections.abc import Iterable

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2 as pb

from obsray.aggregator.metrics.family import Description, Reading, Series
from obsray.base.version import __version__
from obsray.telemetry.metrics import OVERFLOW, Labels


def request(readings: Iterable[Reading], now: int) -> bytes:
    message = ExportMetricsServiceRequest()
    scope = message.resource_metrics.add().scope_metrics.add()
    scope.scope.name, scope.scope.version = "obsray", __version__
    for reading in readings:
        if reading.series or reading.gone:
            _fill(scope.metrics.add(), reading, now)
    encoded: bytes = message.SerializeToString()
    return encoded


def _fill(metric: pb.Metric, reading: Reading, now: int) -> None:
    description, definition = reading.description, reading.description.definition
    metric.name, metric.unit, metric.description = description.pushed_name, definition.unit, definition.doc
    if definition.kind == "histogram":
        metric.histogram.aggregation_temporality = pb.AGGREGATION_TEMPORALITY_CUMULATIVE
        for series in reading.series:
            _fill_histogram(metric.histogram.data_points.add(), description, series, now)
        return
    if definition.kind == "counter":
        metric.sum.aggregation_temporality = pb.AGGREGATION_TEMPORALITY_CUMULATIVE
        metric.sum.is_monotonic = True
    points = metric.sum.data_points if definition.kind == "counter" else metric.gauge.data_points
    for series in reading.series:
        point = points.add(time_unix_nano=now, as_double=series.value)
        if definition.kind == "counter":
            point.start_time_unix_nano = min(series.started, now)
        _label(point, description, series.labels)
    # Without this mark, Prometheus would go on showing a dead node's last values for five minutes.
    for labels in reading.gone:
        point = points.add(time_unix_nano=now, as_double=0, flags=pb.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK)
        _label(point, description, labels)


def _fill_histogram(point: pb.HistogramDataPoint, description: Description, series: Series, now: int) -> None:
    point.start_time_unix_nano, point.time_unix_nano = min(series.started, now), now
    point.count, point.sum = sum(series.counts), series.value
    point.bucket_counts.extend(series.counts)
    point.explicit_bounds.extend(description.definition.buckets)
    _label(point, description, series.labels)
    for kept in sorted(series.exemplars.values(), key=lambda exemplar: exemplar.time):
        with contextlib.suppress(ValueError):
            trace_id, span_id = bytes.fromhex(kept.trace_id), bytes.fromhex(kept.span_id)
            point.exemplars.add(
                time_unix_nano=kept.time, as_double=kept.value, trace_id=trace_id, span_id=span_id
            )


def _label(
    point: pb.NumberDataPoint | pb.HistogramDataPoint, description: Description, labels: Labels
) -> None:
    if labels == OVERFLOW:
        point.attributes.add(key="otel.metric.overflow").value.bool_value = True
        return
    for name, value in labels:
        attribute = point.attributes.add(key=description.pushed_labels.get(name, name))
        if attribute.key == "http.response.status_code" and value.isdecimal() and len(value) == 3:
            attribute.value.int_value = int(value)
        else:
            attribute.value.string_value = value
