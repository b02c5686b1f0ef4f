"""The merge of every process's metrics. No I/O, and no clock but the times that it is handed.

Counters and histograms arrive as differences and are added up, so they keep the share of the dead. A gauge
holds one value for each live writer.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping

import msgspec

from obsray.aggregator.metrics import names
from obsray.aggregator.metrics.expiry import Expiry, Living
from obsray.aggregator.metrics.family import Description, Exemplar, Family, Reading, Series, Share
from obsray.base.tables import Recent
from obsray.telemetry.catalogue import MetricSpec
from obsray.telemetry.metrics import OVERFLOW, Labels
from obsray.telemetry.records import MetricDefinition, MetricPoint, MetricRecord

MAX_USER_METRICS = 2000

_DROPPED = "obsray_metric_points_dropped_total"
_GONE_FOR = 120 * 10**9
_REMEMBERED = 10_000
_CONVENTIONAL_LABELS = (
    "http.request.method", "http.response.status_code", "http.route", "url.scheme", "error.type",
    "network.protocol.name", "network.protocol.version",
)  # fmt: skip
_CONVENTIONAL_NAMES = {
    "http_server_request_duration_seconds": "http.server.request.duration",
    "http_server_active_requests": "http.server.active_requests",
}


class SavedFamily(msgspec.Struct):
    description: Description
    series: list[Series]


def describe(spec: MetricSpec) -> Description:
    definition = MetricDefinition(spec.kind, spec.unit, spec.doc, spec.merge, tuple(map(float, spec.buckets)))
    if spec.name not in _CONVENTIONAL_NAMES:
        return Description(spec.name, spec.name, definition, declared=True)
    labels = {names.label_name(label): label for label in _CONVENTIONAL_LABELS}
    return Description(spec.name, _CONVENTIONAL_NAMES[spec.name], definition, True, labels)


class Registry:
    """Every metric of the cluster, within the limits on series. Its caller holds the metrics' lock."""

    def __init__(
        self,
        catalogue: Mapping[str, MetricSpec],
        max_series: int,
        max_user_series: int,
        warn: Callable[[str, str], None],
    ) -> None:
        """`warn` is told, once, the name of a metric whose points are left out or overflow, and why."""
        self._catalogue = catalogue
        self._max_series = max_series
        self._max_user_series = max_user_series
        self._warn = warn
        self._warned: set[tuple[str, str]] = set()
        self._families: dict[str, Family] = {}
        self._by_source: dict[tuple[str, str, str], Family] = {}
        self._taken = {
            sample: spec.name
            for spec in catalogue.values()
            for sample in names.sample_names(spec.name, spec.kind)
        }
        self._user_metrics = 0
        self._user_series = 0
        self._label_sets: dict[tuple[str, Labels], Labels] = {}
        self._dead: Recent[str, None] = Recent(_REMEMBERED)
        self._lingering = False
        self._expiry = Expiry(catalogue, max_series)
        self._encoded: dict[str, msgspec.Raw] = {}
        self.changed: set[str] = set()
        """The metrics that `save` has yet to encode."""

    def apply(self, writer: str, record: MetricRecord, now: int) -> None:
        for point in record.points:
            if (family := self._family_of(point, now)) is None:
                continue
            labels = self._normalised(family, point.labels)
            if family.definition.kind == "gauge":
                self._set(family, writer, labels, point.value, record.time, now)
            elif point.value is not None and math.isfinite(point.value):
                self._add(family, self._series(family, labels, now), point, record.time)

    def series(self, name: str, labels: Labels, now: int) -> tuple[Family, Series]:
        """A series of the catalogue, for the caller to change. Labels are sorted, and none is empty."""
        family = self._families.get(name) or self._open(describe(self._catalogue[name]))
        return family, self._series(family, labels, now)

    def count(self, name: str, labels: Labels, amount: float, now: int) -> None:
        self.series(name, labels, now)[1].value += amount

    def retire(self, writers: Iterable[str], now: int) -> None:
        """Drop the gauges of writers that have ended. Call it now and then, for those that linger."""
        fresh = set(writers) - self._dead.keys()
        for writer in fresh:
            self._dead.put(writer, None)
        if fresh or self._lingering:
            self._lingering = False
            for family in self._families.values():
                if family.definition.kind == "gauge":
                    self._retire_from(family, fresh, now)

    def expire(self, living: Living, is_a_sink_down: bool, now: int) -> None:
        """Remove those of obsray's own series whose subjects have ended."""
        for name, labels in self._expiry.due(self._families.values(), living, is_a_sink_down, now):
            del self._families[name].series[labels]
            self.changed.add(name)
        self._label_sets.clear()

    def read(self, now: int, only: Container[str] | None = None) -> list[Reading]:
        readings = []
        for name, family in self._families.items():
            if only is not None and name not in only:
                continue
            self._forget_gone(family, now)
            description = family.description
            copy = msgspec.structs.replace(description, pushed_labels=description.pushed_labels.copy())
            readings.append(Reading(copy, list(family.copies()), list(family.gone)))
        return readings

    def save(self) -> list[msgspec.Raw]:
        """Each metric as JSON. Only those that have changed are encoded again."""
        for name in self.changed:
            family = self._families[name]
            saved = SavedFamily(family.description, list(family.series.values()))
            self._encoded[name] = msgspec.Raw(msgspec.json.encode(saved))
        self.changed.clear()
        return list(self._encoded.values())

    def restore(self, families: Iterable[msgspec.Raw]) -> None:
        for encoded in families:
            saved = msgspec.json.decode(encoded, type=SavedFamily)
            family = self._open(saved.description)
            family.series = {series.labels: series for series in saved.series}
            self._user_series += 0 if saved.description.declared else len(saved.series)
        self._lingering = True

    def _family_of(self, point: MetricPoint, now: int) -> Family | None:
        given = point.definition
        source = (point.name, "", "") if given is None else (point.name, given.kind, given.unit)
        if (family := self._by_source.get(source)) is not None:
            return family
        name = point.name if given is None else names.metric_name(point.name, given.kind, given.unit)
        spec, family = self._catalogue.get(name), self._families.get(name)
        if given is None:
            if spec is None:
                return self._drop(name, "conflict", "it is not in this version's catalogue", now)
        elif self._conflicts(name, given, spec, family):
            return self._drop(name, "conflict", "another metric has that name", now)
        if family is None and spec is not None:
            family = self._open(describe(spec))
        elif family is None and given is not None:
            if self._user_metrics >= MAX_USER_METRICS:
                return self._drop("*", "limit", f"there are {MAX_USER_METRICS} metrics already", now)
            family = self._open(Description(name, names.pushed_name(point.name), given, declared=False))
        if family is not None and len(self._by_source) < _REMEMBERED:
            self._by_source[source] = family
        return family

    def _conflicts(
        self, name: str, given: MetricDefinition, spec: MetricSpec | None, family: Family | None
    ) -> bool:
        if given.kind not in ("counter", "gauge", "histogram"):
            return True
        if spec is not None:
            # A program may add to a metric of the semantic conventions, but not to obsray's own.
            return name not in _CONVENTIONAL_NAMES or spec.kind != given.kind
        if family is not None:
            return family.definition.kind != given.kind
        return any(sample in self._taken for sample in names.sample_names(name, given.kind))

    def _open(self, description: Description) -> Family:
        name = description.name
        family = self._families[name] = Family(description)
        self._taken.update(dict.fromkeys(names.sample_names(name, description.definition.kind), name))
        self._user_metrics += not description.declared
        self.changed.add(name)
        return family

    def _drop(self, name: str, reason: str, why: str, now: int) -> Family | None:
        self.count(_DROPPED, (("reason", reason),), 1, now)
        self._warn_once(name, f"Its points are left out: {why}.")
        return None

    def _warn_once(self, name: str, text: str) -> None:
        if (name, text) not in self._warned and len(self._warned) < 100:
            self._warned.add((name, text))
            self._warn(name, text)

    def _normalised(self, family: Family, labels: Labels) -> Labels:
        """Labels as Prometheus will store them, so that no two series turn into one there."""
        key = (family.description.name, labels)
        if (known := self._label_sets.get(key)) is not None:
            return known
        values: dict[str, str] = {}
        pushed = family.description.pushed_labels
        for given, value in labels:
            name = names.label_name(given)
            if value:
                values[name] = f"{values[name]};{value}" if name in values else value
                if given != name == given.replace(".", "_") and len(pushed) < 1000:
                    pushed.setdefault(name, given)
        if len(self._label_sets) >= _REMEMBERED:
            self._label_sets.clear()
        known = self._label_sets[key] = tuple(sorted(values.items()))
        return known

    def _series(self, family: Family, labels: Labels, now: int) -> Series:
        name, declared = family.description.name, family.description.declared
        self.changed.add(name)
        if (series := family.series.get(labels)) is not None:
            return series
        if len(family.series) >= self._max_series or (
            not declared and labels and self._user_series >= self._max_user_series
        ):
            self._warn_once(name, "It has too many series: further ones are added up in one.")
            labels = OVERFLOW
            if (series := family.series.get(labels)) is not None:
                return series
        self._user_series += not declared
        return family.open(labels, now)

    def _add(self, family: Family, series: Series, point: MetricPoint, time: int) -> None:
        value = point.value or 0.0
        if math.isfinite(series.value + value) and (value >= 0 or family.definition.kind == "histogram"):
            series.value += value
        if family.definition.kind == "histogram":
            family.add_counts(series, point.counts or {}, (point.definition or family.definition).buckets)
            if point.exemplar is not None and math.isfinite(point.exemplar[2]):
                family.add_exemplar(series, Exemplar(*point.exemplar, time))

    def _set(
        self, family: Family, writer: str, labels: Labels, value: float | None, time: int, now: int
    ) -> None:
        if writer in self._dead:
            return
        target = OVERFLOW if family.overflowed(writer, labels) else labels
        if value is None and target not in family.series:
            return
        series = self._series(family, target, now)
        before = len(family.series)
        family.set_share(series, writer, labels, None if value is None else Share(repr(value), time), now)
        self._after_closing(family, before, now)

    def _retire_from(self, family: Family, writers: set[str], now: int) -> None:
        before = len(family.series)
        if family.retire(writers, now):
            self.changed.add(family.description.name)
            self._after_closing(family, before, now)
        if family.definition.merge == "last" and not self._lingering:
            shares = (share for series in family.series.values() for share in series.shares.values())
            self._lingering = any(share.expires is not None for share in shares)

    def _after_closing(self, family: Family, before: int, now: int) -> None:
        if closed := before - len(family.series):
            self._user_series -= 0 if family.description.declared else closed
            self._forget_gone(family, now)

    def _forget_gone(self, family: Family, now: int) -> None:
        gone = family.gone
        while gone and (len(gone) > self._max_series or next(iter(gone.values())) + _GONE_FOR < now):
            del gone[next(iter(gone))]
