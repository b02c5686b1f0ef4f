"""OpenTelemetry's meters and instruments, recording into obsray's own until the program sets a provider."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from opentelemetry import metrics as api

from obsray.telemetry import metrics
from obsray.telemetry.otel.polling import Poller
from obsray.telemetry.records import MetricDefinition

_DEFAULT_BUCKETS = (0, 5, 10, 25, 50, 75, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000)
# OpenTelemetry's defaults suit milliseconds: in seconds, nearly everything would share one bucket.
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)


class MeterProvider(api.MeterProvider):
    """The one provider of a process, which remembers what to hand over to the program's own."""

    def __init__(self) -> None:
        self.successor: api.MeterProvider | None = None
        self.observables: list[_Observable] = []

    def get_meter(
        self, name: str, version: Any = None, schema_url: Any = None, *_: Any, **__: Any
    ) -> "Meter":
        return Meter(self, name, version, schema_url)

    def give_way(self, successor: api.MeterProvider) -> None:
        self.successor = successor
        metrics.pollers[:] = [poller for poller in metrics.pollers if not isinstance(poller, Poller)]
        for observable in self.observables:
            observable.successor()


def reduce_meter(meter: Any) -> tuple[Any, ...]:
    """For pickle: in another process, it is a meter of that process's provider."""
    return api.get_meter, (meter.name, meter.version, None, meter.schema_url)


class Meter(api.Meter):
    """Makes OpenTelemetry instruments that record into obsray's. Any thread may use it."""

    def __init__(self, provider: MeterProvider, name: str, version: Any, schema_url: Any) -> None:
        super().__init__(name, version, schema_url)
        self.provider = provider

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_meter(self)

    def create_counter(self, name: str, unit: str = "", description: str = "", **_: Any) -> Any:
        return _Counter(self, name, unit, description)

    def create_up_down_counter(self, name: str, unit: str = "", description: str = "", **_: Any) -> Any:
        return _UpDownCounter(self, name, unit, description)

    def create_gauge(self, name: str, unit: str = "", description: str = "", **_: Any) -> Any:
        return _Gauge(self, name, unit, description)

    def create_histogram(self, name: str, unit: str = "", description: str = "", **options: Any) -> Any:
        advised = options.get("explicit_bucket_boundaries_advisory")
        usual = _SECONDS_BUCKETS if unit == "s" else _DEFAULT_BUCKETS
        bounds = usual if advised is None or not len(advised) else advised
        return _Histogram(self, name, unit, description, bounds, explicit_bucket_boundaries_advisory=advised)

    def create_observable_counter(
        self, name: str, callbacks: Any = None, unit: str = "", description: str = "", **_: Any
    ) -> Any:
        return _ObservableCounter(self, name, unit, description, callbacks)

    def create_observable_up_down_counter(
        self, name: str, callbacks: Any = None, unit: str = "", description: str = "", **_: Any
    ) -> Any:
        return _ObservableUpDownCounter(self, name, unit, description, callbacks)

    def create_observable_gauge(
        self, name: str, callbacks: Any = None, unit: str = "", description: str = "", **_: Any
    ) -> Any:
        return _ObservableGauge(self, name, unit, description, callbacks)


class _Instrument:
    """One of obsray's instruments, and the call that makes its like on another provider's meter."""

    method: str
    kind: str
    merge = "sum"

    def __init__(
        self, meter: Meter, name: str, unit: str, doc: str, bounds: Sequence[float] = (), **options: Any
    ) -> None:
        self._meter = meter
        self._provider = meter.provider
        self._create = operator.methodcaller(self.method, name, unit=unit, description=doc, **options)
        self._successor: Any = None
        buckets = tuple(sorted({float(it) for it in bounds if math.isfinite(it)}))[: metrics.MAX_BUCKETS]
        definition = MetricDefinition(
            self.kind, str(unit or "")[:63], str(doc or "")[:1000], self.merge, buckets
        )
        self._ours = metrics.user_instrument(str(name)[:255], definition)

    def successor(self) -> Any:
        if self._successor is None and (provider := self._provider.successor) is not None:
            meter = self._meter
            self._successor = self._create(provider.get_meter(meter.name, meter.version, meter.schema_url))
        return self._successor

    def __reduce__(self) -> tuple[Any, ...]:
        return self._create, (self._meter,)


class _Adding(_Instrument):
    def add(self, amount: float, attributes: Any = None, context: Any = None, **_: Any) -> None:
        if self._provider.successor is None:
            self._ours.add(amount, attributes)
        else:
            self.successor().add(amount, attributes, context)


class _Counter(_Adding, api.Counter):
    method, kind = "create_counter", "counter"


class _UpDownCounter(_Adding, api.UpDownCounter):
    method, kind = "create_up_down_counter", "gauge"


class _Gauge(_Instrument, api.Synchronous):
    method, kind, merge = "create_gauge", "gauge", "last"

    def set(self, amount: float, attributes: Any = None, context: Any = None, **_: Any) -> None:
        if self._provider.successor is None:
            self._ours.set(amount, attributes)
        else:
            self.successor().set(amount, attributes, context)


class _Histogram(_Instrument, api.Histogram):
    method, kind = "create_histogram", "histogram"

    def record(self, amount: float, attributes: Any = None, context: Any = None, **_: Any) -> None:
        if self._provider.successor is None:
            self._ours.observe(amount, attributes)
        else:
            self.successor().record(amount, attributes, context)


class _Observable(_Instrument):
    """An instrument whose values come from callbacks, which the metrics timer polls."""

    def __init__(self, meter: Meter, name: str, unit: str, doc: str, callbacks: Any) -> None:
        super().__init__(meter, name, unit, doc, callbacks=callbacks)
        if self.successor() is None and Poller(self._ours, callbacks or ()).start():
            self._provider.observables.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its callbacks stay with the process that made it."""
        return api.NoOpObservableGauge, (self._ours.name,)


class _ObservableCounter(_Observable, api.ObservableCounter):
    method, kind = "create_observable_counter", "counter"


class _ObservableUpDownCounter(_Observable, api.ObservableUpDownCounter):
    method, kind = "create_observable_up_down_counter", "gauge"


class _ObservableGauge(_Observable, api.ObservableGauge):
    method, kind, merge = "create_observable_gauge", "gauge", "last"
