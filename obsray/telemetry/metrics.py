"""This process's metrics: changes are added up in memory and written to the journal as differences.

A change is written at once while there are few of them. Past `_WRITES_PER_SECOND` they are gathered, and
written when the task that made them returns, within a second, or when the journal closes, whichever is first.
A buffered instrument always waits for the second.
"""

import math
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping

import msgspec

from obsray.telemetry import active, catalogue, recorder
from obsray.telemetry.records import MetricDefinition, MetricPoint, MetricRecord, Writer

Labels = tuple[tuple[str, str], ...]

OVERFLOW: Labels = (("otel_metric_overflow", "true"),)
"""The series that stands for all those past a cap."""

MAX_LABELS = 32
MAX_LABEL_LENGTH = 200
MAX_BUCKETS = 160

_WRITES_PER_SECOND = 100
_FLUSH_SECONDS = 1.0
_MAX_PENDING = 5000
_MAX_GAUGE_SERIES = 5000
_REMEMBERED_LABEL_SETS = 1000
# With the limits above, this keeps a record under the journal's largest.
_POINTS_PER_RECORD = 16

owed = False
"""Whether something is pending that the running task must write before it returns."""

pollers: list[Callable[[], None]] = []
"""Called about once a second, and when the journal closes, to read instruments that have callbacks."""

_lock = threading.RLock()
_pending: dict[tuple["Instrument", Labels], MetricPoint] = {}
_levels: dict[tuple[str, Labels], float] = {}
_label_keys: dict[tuple[object, ...], Labels] = {}
_allowance = float(_WRITES_PER_SECOND)
_allowance_at = 0.0
_timer: threading.Timer | None = None
_connected = False
_forked = False
_instruments: dict[tuple[str, bool], "Instrument"] = {}


def label_key(labels: Mapping[str, object] | None) -> Labels:
    if not labels:
        return ()
    # With their types, since 1, 1.0 and True are equal as keys.
    given = (*labels.items(), *map(type, labels.values()))
    try:
        return _label_keys[given]
    except (KeyError, TypeError):
        pairs = [(_text(str(name)), _text(value)) for name, value in labels.items()]
    key = tuple(sorted(pairs)[:MAX_LABELS])
    if all(type(it) in (int, bool) or (type(it) is str and len(it) < 100) for it in labels.values()):
        if len(_label_keys) >= _REMEMBERED_LABEL_SETS:
            _label_keys.clear()
        _label_keys[given] = key
    return key


def _text(value: object) -> str:
    if type(value) is bool:
        return "true" if value else "false"
    return "" if value is None else _utf8(str(value)[:MAX_LABEL_LENGTH])[:MAX_LABEL_LENGTH]


def _utf8(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates, which the journal cannot encode."""
    return text.encode(errors="backslashreplace").decode()


class Instrument:
    """A counter, gauge or histogram. Values that are not finite are left out of counters and histograms."""

    def __init__(self, name: str, definition: MetricDefinition, *, declared: bool, buffered: bool) -> None:
        self.name = name
        self.definition = definition
        self.buffered = buffered
        self.sent_definition = None if declared else definition

    def labels(self, labels: Mapping[str, object] | None = None) -> "Series":
        """One series, to keep and use again where every microsecond counts."""
        return Series(self, label_key(labels))

    def add(self, value: float = 1, labels: Mapping[str, object] | None = None) -> None:
        """Raise a counter, or move this process's share of a gauge up or down."""
        Series(self, label_key(labels)).add(value)

    def set(self, value: float, labels: Mapping[str, object] | None = None) -> None:
        Series(self, label_key(labels)).set(value)

    def remove(self, labels: Mapping[str, object] | None = None) -> None:
        """Withdraw this process's share of a gauge's series."""
        Series(self, label_key(labels)).remove()

    def observe(self, value: float, labels: Mapping[str, object] | None = None) -> None:
        Series(self, label_key(labels)).observe(value)

    def __reduce__(self) -> tuple[Callable[..., "Instrument"], tuple[object, ...]]:
        return _rebuild, (self.name, self.sent_definition, self.buffered)


class Series:
    """One instrument with one set of labels. Any thread may use it."""

    __slots__ = ("_instrument", "_key", "_labels")

    def __init__(self, instrument: Instrument, labels: Labels) -> None:
        self._instrument = instrument
        self._labels = labels
        self._key = (instrument, labels)

    def add(self, value: float = 1) -> None:
        if not math.isfinite(value):
            return
        with _lock:
            if self._instrument.definition.kind == "gauge":
                name = self._instrument.name
                if (level := _levels.get((name, labels := self._labels))) is None:
                    level = _levels.get((name, labels := self._labels_if_new()))
                self._level(labels, level, (level or 0) + float(value))
            elif value >= 0:
                point = _pending.get(self._key) or _open(self._instrument, self._labels)
                point.value = (point.value or 0.0) + float(value)
                _changed(self._instrument)

    def set(self, value: float) -> None:
        with _lock:
            name = self._instrument.name
            if (level := _levels.get((name, labels := self._labels))) is None:
                level = _levels.get((name, labels := self._labels_if_new()))
            self._level(labels, level, float(value))

    def remove(self) -> None:
        with _lock:
            if _levels.pop((self._instrument.name, self._labels), None) is not None:
                (_pending.get(self._key) or _open(self._instrument, self._labels)).value = None
                _changed(self._instrument)

    def observe(self, value: float) -> None:
        if not math.isfinite(value):
            return
        value = float(value)
        bucket = bisect_left(self._instrument.definition.buckets, value)
        with _lock:
            point = _pending.get(self._key) or _open(self._instrument, self._labels)
            if (counts := point.counts) is None:
                counts = point.counts = {}
            counts[bucket] = counts.get(bucket, 0) + 1
            point.value = (point.value or 0.0) + value
            if point.exemplar is None or value > point.exemplar[2]:
                span = active.span()
                if span is not None and span.sampled and span.span_id:
                    point.exemplar = (span.trace_id, span.span_id, value)
            _changed(self._instrument)

    def _labels_if_new(self) -> Labels:
        return self._labels if len(_levels) < _MAX_GAUGE_SERIES else OVERFLOW

    def _level(self, labels: Labels, before: float | None, value: float) -> None:
        instrument = self._instrument
        # Where the latest of several processes wins, a repeated value is still news.
        if before != value or instrument.definition.merge == "last":
            _levels[instrument.name, labels] = value
            (_pending.get((instrument, labels)) or _open(instrument, labels)).value = value
            _changed(instrument)


def instrument(name: str, *, buffered: bool | None = None) -> Instrument:
    """A metric of the catalogue. Unless `buffered` says, it is buffered in daemons alone."""
    if buffered is None:
        journal = recorder.journal()
        buffered = journal is not None and journal.writer.source not in ("driver", "worker")
    if (found := _instruments.get((name, buffered))) is None:
        if (spec := catalogue.metrics().get(name)) is None:
            raise ValueError(f"{name!r} is not in the metric catalogue")
        definition = MetricDefinition(spec.kind, spec.unit, spec.doc, spec.merge, spec.buckets)
        found = _instruments[name, buffered] = Instrument(name, definition, declared=True, buffered=buffered)
    return found


def user_instrument(name: str, definition: MetricDefinition) -> Instrument:
    definition = msgspec.structs.replace(definition, unit=_utf8(definition.unit), doc=_utf8(definition.doc))
    return Instrument(_utf8(name), definition, declared=False, buffered=False)


def _rebuild(name: str, definition: MetricDefinition | None, buffered: bool) -> Instrument:
    return instrument(name, buffered=buffered) if definition is None else user_instrument(name, definition)


def _open(instrument: Instrument, labels: Labels) -> MetricPoint:
    if len(_pending) >= _MAX_PENDING:
        flush()
    if len(_pending) >= _MAX_PENDING:  # There is no cluster to write to yet.
        labels = OVERFLOW
    point = MetricPoint(instrument.name, labels, 0.0, None, None, instrument.sent_definition)
    return _pending.setdefault((instrument, labels), point)


def _changed(instrument: Instrument) -> None:
    global owed, _allowance, _allowance_at
    if _forked:
        flush()
        return
    if not instrument.buffered:
        now = time.monotonic()
        _allowance = min(_allowance + (now - _allowance_at) * _WRITES_PER_SECOND, _WRITES_PER_SECOND)
        _allowance_at = now
        if _allowance >= 1:
            _allowance -= 1
            flush()
            return
        owed = True
    if _timer is None:
        flush_soon()


def flush() -> None:
    """Write what is pending. Outside a cluster it is kept for the next one."""
    global owed, _pending
    with _lock:
        if _pending and (journal := recorder.journal()) is not None:
            points, _pending = list(_pending.values()), {}
            now = time.time_ns()
            for start in range(0, len(points), _POINTS_PER_RECORD):
                journal.append(MetricRecord(now, points[start : start + _POINTS_PER_RECORD]))
        # Only now, so that no other thread's task returns while its points are on their way.
        owed = False


def flush_soon() -> None:
    global _timer
    with _lock:
        if recorder.journal() is not None and _timer is None:
            _timer = threading.Timer(_FLUSH_SECONDS, _tick)
            _timer.name, _timer.daemon = "obsray-metrics", True
            try:
                _timer.start()
            except RuntimeError:  # The interpreter is exiting, or out of threads.
                _timer = None
                flush()


def _tick() -> None:
    global _timer
    _poll()
    with _lock:
        if _timer is threading.current_thread():
            _timer = None
            flush()
            if pollers:
                flush_soon()


def _poll() -> None:
    for poller in tuple(pollers):
        poller()


def _on_open(writer: Writer) -> None:
    global _connected
    _connected = True
    flush()
    if pollers:
        flush_soon()


def _on_close() -> None:
    global _connected, _timer
    _poll()
    with _lock:
        _connected = False
        flush()
        _levels.clear()
        timer, _timer = _timer, None
    if timer is not None and timer is not threading.current_thread():
        timer.cancel()
        timer.join(_FLUSH_SECONDS)


def _after_fork() -> None:
    """What the parent counted is the parent's to write. A child ends unannounced, so it gathers nothing."""
    global owed, _forked, _lock, _timer
    owed, _forked, _lock, _timer = False, _connected, threading.RLock(), None
    _pending.clear()
    _levels.clear()
    pollers.clear()


recorder.on_open.append(_on_open)
recorder.on_close.append(_on_close)
os.register_at_fork(after_in_child=_after_fork)
