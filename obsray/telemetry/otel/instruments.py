"""What OpenTelemetry's instruments record, as obsray's own instruments. They arrive as the API's proxies."""

import inspect
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from obsray.telemetry import logs, metrics
from obsray.telemetry.records import MetricDefinition

_DEFAULT_BUCKETS = (0, 5, 10, 25, 50, 75, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000)
# OpenTelemetry's defaults suit milliseconds: in seconds, nearly everything would share one bucket.
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)
_KINDS = {
    "Counter": ("counter", "sum"),
    "UpDownCounter": ("gauge", "sum"),
    "Gauge": ("gauge", "last"),
    "Histogram": ("histogram", "sum"),
}

_log = logs.get_logger("obsray.metrics")


def _instrument(proxy: Any) -> metrics.Instrument:
    found: metrics.Instrument | None = proxy.__dict__.get("_obsray_instrument")
    if found is None:
        kind, merge = _KINDS[type(proxy).__name__.removeprefix("_Proxy").removeprefix("Observable")]
        unit, doc = str(proxy._unit or "")[:63], str(proxy._description or "")[:1000]
        buckets: tuple[float, ...] = ()
        if kind == "histogram":
            advised = proxy._explicit_bucket_boundaries_advisory
            bounds = advised or (_SECONDS_BUCKETS if unit == "s" else _DEFAULT_BUCKETS)
            buckets = tuple(sorted({float(b) for b in bounds if math.isfinite(b)}))[: metrics.MAX_BUCKETS]
        definition = MetricDefinition(kind, unit, doc, merge, buckets)
        found = proxy._obsray_instrument = metrics.user_instrument(str(proxy._name)[:255], definition)
    return found


def record(proxy: Any, amount: float, attributes: Mapping[str, object] | None) -> None:
    instrument = _instrument(proxy)
    if instrument.definition.kind == "histogram":
        instrument.observe(amount, attributes)
    elif instrument.definition.merge == "last":
        instrument.set(amount, attributes)
    else:
        instrument.add(amount, attributes)


def poll(proxy: Any) -> None:
    """Read an observable instrument's callbacks from now on."""
    if not any(isinstance(known, _Poller) and known.repeats(proxy) for known in metrics.pollers):
        metrics.pollers.append(_Poller(proxy))
        metrics.flush_soon()


class _Poller:
    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy
        self._seen: dict[metrics.Labels, float] = {}
        self._failed = False
        self._lock = threading.Lock()

    def repeats(self, proxy: Any) -> bool:
        """A task that creates its instrument each time that it runs still has one, as with the SDK."""
        return type(proxy) is type(self._proxy) and bool(proxy._name == self._proxy._name)

    def __call__(self) -> None:
        if self._proxy._real_instrument is None and self._lock.acquire(blocking=False):
            try:
                self._update({metrics.label_key(it.attributes): float(it.value) for it in self._observe()})
            except Exception:
                if not self._failed:
                    _log.exception("A metric's callback failed", metric=self._proxy._name)
                self._failed = True
            finally:
                self._lock.release()

    def _observe(self) -> Iterator[Any]:
        from opentelemetry.metrics import CallbackOptions

        for callback in self._proxy._callbacks or ():
            if not callable(callback) and inspect.getgeneratorstate(callback) == inspect.GEN_CREATED:
                next(callback)
            read = callback if callable(callback) else callback.send
            yield from read(CallbackOptions())

    def _update(self, values: dict[metrics.Labels, float]) -> None:
        instrument = _instrument(self._proxy)
        if instrument.definition.kind == "counter":
            for labels, value in values.items():
                before = self._seen.get(labels)
                if value != before:
                    # A total that fell has started again from zero.
                    metrics.Series(instrument, labels).add(
                        value - before if before and value > before else value
                    )
            self._seen.update(values)
            return
        for labels in self._seen.keys() - values.keys():
            metrics.Series(instrument, labels).remove()
        for labels, value in values.items():
            metrics.Series(instrument, labels).set(value)
        self._seen = values
