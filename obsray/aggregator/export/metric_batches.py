"""The cluster's metrics as a batch: cumulative as they come, or as deltas from an earlier push."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from obsray.aggregator.export.interface import Signal

_Placed = tuple[Any, Any, Any]
"""A resource, a scope and a metric."""


class MetricBatch:
    """The data points of one push, or a part of them."""

    signal: Signal = "metrics"

    def __init__(self, metrics: list[_Placed]) -> None:
        self._metrics = metrics

    @classmethod
    def of(cls, totals: bytes, since: bytes | None = None) -> "MetricBatch":
        metrics = [placed for placed in _placed(totals) if _data(placed[2]).data_points]
        if since is not None:
            earlier = {key: point for placed in _placed(since) for key, point in _series(placed)}
            for placed in metrics:
                _subtract(placed, earlier)
        return cls(metrics)

    def __len__(self) -> int:
        return sum(len(_data(metric).data_points) for _, _, metric in self._metrics)

    def size(self) -> int:
        return sum(metric.ByteSize() for _, _, metric in self._metrics)

    def halves(self) -> list["MetricBatch"]:
        if half := len(self._metrics) // 2:
            return [MetricBatch(self._metrics[:half]), MetricBatch(self._metrics[half:])]
        resource, scope, metric = self._metrics[0]
        first, second = copy.deepcopy(metric), copy.deepcopy(metric)
        half = len(self) // 2
        del _data(first).data_points[half:], _data(second).data_points[:half]
        return [MetricBatch([(resource, scope, part)]) for part in (first, second)]

    def otlp(self) -> bytes:
        request = ExportMetricsServiceRequest()
        previous = None
        for resource, scope, metric in self._metrics:
            if previous != (resource, scope):
                previous = resource, scope
                scoped = request.resource_metrics.add(resource=resource).scope_metrics.add(scope=scope)
            scoped.metrics.append(metric)
        return request.SerializeToString()

    def records(self) -> list[dict[str, Any]]:
        return [json_format.MessageToDict(metric) for _, _, metric in self._metrics]


def with_resource(totals: bytes, attributes: Mapping[str, str]) -> bytes:
    request = ExportMetricsServiceRequest.FromString(totals)
    for key, value in attributes.items():
        request.resource_metrics[0].resource.attributes.add(key=key).value.string_value = value
    return request.SerializeToString()


def _placed(request: bytes) -> Iterator[_Placed]:
    for group in ExportMetricsServiceRequest.FromString(request).resource_metrics:
        for scoped in group.scope_metrics:
            yield from ((group.resource, scoped.scope, m) for m in scoped.metrics if m.WhichOneof("data"))


def _data(metric: Any) -> Any:
    return getattr(metric, metric.WhichOneof("data"))


def _series(placed: _Placed) -> Iterator[tuple[object, Any]]:
    resource, _, metric = placed
    for point in _data(metric).data_points:
        labels = frozenset(pair.SerializeToString() for pair in (*resource.attributes, *point.attributes))
        yield (metric.name, metric.WhichOneof("data"), labels), point


def _subtract(placed: _Placed, earlier: dict[object, Any]) -> None:
    """Counters and histograms become deltas. Gauges and up-down counters stay as they are."""
    metric = placed[2]
    if not (metric.HasField("histogram") or (metric.HasField("sum") and metric.sum.is_monotonic)):
        return
    _data(metric).aggregation_temporality = AGGREGATION_TEMPORALITY_DELTA
    for key, point in _series(placed):
        if (old := earlier.get(key)) is None:
            continue
        if old.start_time_unix_nano < old.time_unix_nano < point.start_time_unix_nano:  # It has begun again.
            continue
        if metric.HasField("sum"):
            now, before = point.as_double or point.as_int, old.as_double or old.as_int
            if now < before:
                continue
            if point.HasField("as_int") and isinstance(before, int):
                point.as_int = now - before
            else:
                point.as_double = now - before
        else:
            counts = [
                now - before for now, before in zip(point.bucket_counts, old.bucket_counts, strict=False)
            ]
            if point.explicit_bounds != old.explicit_bounds or min([*counts, point.count - old.count]) < 0:
                continue
            point.bucket_counts[:], point.count, point.sum = (
                counts,
                point.count - old.count,
                point.sum - old.sum,
            )
            point.ClearField("min")
            point.ClearField("max")
        point.start_time_unix_nano = old.time_unix_nano
