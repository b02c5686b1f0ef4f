"""Decides which of obsray's own series are of something that has ended, and may go. No I/O, and no clock.

A cluster that lives long has any number of nodes, replicas and runs in turn. If their series stayed, they would
crowd out those of the living. They are removed and not added to another, where `rate()` would show a false burst.
"""

from collections.abc import Iterable, Iterator, Mapping

from obsray.aggregator.metrics.family import Family
from obsray.history.model import Event
from obsray.telemetry.catalogue.kinds import MetricSpec, Subject
from obsray.telemetry.metrics import MAX_LABEL_LENGTH, Labels

EVERY = 30 * 10**9
AFTER = 300 * 10**9
"""Prometheus looks back so far, and so must scrape more often than this."""

Living = Mapping[str, Mapping[str, Event]]
"""For each kind of entity, the latest event of each one that has not ended."""

_NODE = Subject(("node",), {"node_id": "entity_id"})


class Expiry:
    """Remembers since when each series has been unchanged and without its subject."""

    def __init__(self, catalogue: Mapping[str, MetricSpec], max_series: int) -> None:
        self._subjects = {
            name: [*[_NODE] * ("node_id" in spec.labels), *spec.about]
            for name, spec in catalogue.items()
            if spec.kind != "gauge"
        }
        self._max_series = max_series
        self._idle: dict[tuple[str, Labels], tuple[int, float, int]] = {}

    def due(
        self, families: Iterable[Family], living: Living, is_a_sink_down: bool, now: int
    ) -> list[tuple[str, Labels]]:
        """Call it once in `EVERY`. A sink that is down lacks the last values, and only a full metric cannot wait."""
        before, self._idle, found = self._idle, {}, []
        for family in families:
            name, is_full = family.description.name, len(family.series) >= self._max_series
            for labels in self._orphans(family, living):
                series, key = family.series[labels], (name, labels)
                since, *total = before.get(key, (now,))
                if total != [series.value, sum(series.counts)] or (is_a_sink_down and not is_full):
                    since = now
                if now - since >= (EVERY if is_full else AFTER):
                    found.append(key)
                else:
                    self._idle[key] = since, series.value, sum(series.counts)
        return found

    def _orphans(self, family: Family, living: Living) -> set[Labels]:
        found = set()
        for subject in self._subjects.get(family.description.name, ()):
            names = set(_names_of(subject, living))
            for labels in family.series:
                values = dict(labels)
                is_about_one = (
                    subject.where.items() <= values.items() and subject.fields.keys() <= values.keys()
                )
                if is_about_one and tuple(values[label] for label in subject.fields) not in names:
                    found.add(labels)
        return found


def _names_of(subject: Subject, living: Living) -> Iterator[tuple[str, ...]]:
    for entity in subject.entities:
        for event in living.get(entity, {}).values():
            values = (
                getattr(event, field, None) or event.attributes.get(field)
                for field in subject.fields.values()
            )
            yield tuple(str(value)[:MAX_LABEL_LENGTH] for value in values)
