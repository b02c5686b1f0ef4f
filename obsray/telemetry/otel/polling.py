"""Reads the callbacks of OpenTelemetry's observable instruments."""

import inspect
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from opentelemetry.metrics import CallbackOptions

from obsray.telemetry import logs, metrics

_log = logs.get_logger("obsray.metrics")


class Poller:
    """Turns one instrument's observations into changes. Any thread may call it."""

    def __init__(self, instrument: metrics.Instrument, callbacks: Iterable[Any]) -> None:
        self._instrument = instrument
        self._callbacks = list(callbacks)
        self.identity = (instrument.name, instrument.definition.kind, instrument.definition.merge)
        self._seen: dict[metrics.Labels, float] = {}
        self._failed = False
        self._lock = threading.Lock()

    def start(self) -> bool:
        """False for a repeat: a task that makes its instrument in each run still has one, as with the SDK."""
        if any(isinstance(it, Poller) and it.identity == self.identity for it in metrics.pollers):
            return False
        metrics.pollers.append(self)
        metrics.flush_soon()
        return True

    def __call__(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._update({metrics.label_key(it.attributes): float(it.value) for it in self._observe()})
            except Exception:
                if not self._failed:
                    _log.exception("A metric's callback failed", metric=self._instrument.name)
                self._failed = True
            finally:
                self._lock.release()

    def _observe(self) -> Iterator[Any]:
        for callback in self._callbacks:
            if not callable(callback) and inspect.getgeneratorstate(callback) == inspect.GEN_CREATED:
                next(callback)
            read = callback if callable(callback) else callback.send
            yield from read(CallbackOptions())

    def _update(self, values: dict[metrics.Labels, float]) -> None:
        instrument = self._instrument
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
