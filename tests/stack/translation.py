"""What Prometheus makes of an OTLP request, by the rules of OpenTelemetry's specification.

Written apart from the aggregator's own naming, which it checks.
"""

import math
import re

from tests.support.otlp import attributes_of

_UNIT_SUFFIXES = {"": None, "1": None, "s": "seconds", "ms": "milliseconds", "By": "bytes"}
_NO_RECORDED_VALUE = 1


def _name(metric, kind):
    words = [word for word in re.split(r"[^a-zA-Z0-9:]", metric.name) if word]
    suffix = _UNIT_SUFFIXES[re.sub(r"\{.*?\}", "", metric.unit)]
    if suffix and suffix not in words:
        words.append(suffix)
    if kind == "sum" and metric.sum.is_monotonic:
        words = [word for word in words if word != "total"] + ["total"]
    if kind == "gauge" and metric.unit == "1":
        words = [word for word in words if word != "ratio"] + ["ratio"]
    return "_".join(words)


def _labels(point):
    values = attributes_of(point.attributes)
    texts = {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in values.items()
    }
    return {re.sub(r"[^a-zA-Z0-9_]", "_", key): text for key, text in texts.items() if text}


def pushed_series(receiver):
    """The name and labels of each series in the latest push."""
    metrics = [item.proto for item in receiver.metrics().values()]
    points = [
        (metric, kind, point)
        for metric in metrics
        for kind in [metric.WhichOneof("data")]
        for point in getattr(metric, kind).data_points
    ]
    latest = max((point.time_unix_nano for _, _, point in points), default=0)
    series = set()
    for metric, kind, point in points:
        if point.time_unix_nano == latest and not point.flags & _NO_RECORDED_VALUE:
            name, labels = _name(metric, kind), frozenset(_labels(point).items())
            if kind == "histogram":
                series |= {(f"{name}_sum", labels), (f"{name}_count", labels)}
                series |= {
                    (f"{name}_bucket", labels | {("le", le)}) for le in (*point.explicit_bounds, math.inf)
                }
            else:
                series.add((name, labels))
    return series
