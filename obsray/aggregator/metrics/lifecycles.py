"""Metrics that are computed from events, so that they cannot disagree with the history."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.aggregator.metrics import tasks
from obsray.aggregator.metrics.registry import Registry
from obsray.base.tables import Recent
from obsray.history.writing import blocks
from obsray.history.writing.incoming import Batch
from obsray.telemetry import catalogue
from obsray.telemetry.metrics import MAX_LABEL_LENGTH, Labels

_GAUGES = {
    "task": "obsray_tasks",
    "actor": "obsray_actors",
    "node": "obsray_nodes",
    "job": "obsray_jobs",
    "placement_group": "obsray_placement_groups",
}
_WAITERS = ("queue", "actor", "placement_group")
_FOLLOWED = ("queue", "actor", "placement_group", "node", "job", "worker")
_COLUMNS = ["name", "entity", "entity_id", "state", "label", "reason", "writer"]
_REMEMBERED_ENDINGS = 10_000

# `rate()` misses what a series held when it first appeared, so those that alerts watch start at zero.
_NODE_ENDINGS = ("DRAINED", "PREEMPTED", "HEARTBEAT_LOST", "NODE_DIED", "SHUTDOWN")
_WORKER_ENDINGS = ("WORKER_DIED", "OUT_OF_MEMORY")
_TASK_FAILURES = (
    "EXCEPTION",
    "WORKER_DIED",
    "OUT_OF_MEMORY",
    "NODE_DIED",
    "ACTOR_DIED",
    "DEPENDENCY_FAILED",
    "TIMEOUT",
)


class Wait(NamedTuple):
    entity: str
    reason: str
    writer: str


class Tally(msgspec.Struct):
    """What must outlive a restart, beside the registry."""

    ended: dict[str, dict[str, int]] = {}
    """For each entity, how many have ended in each state."""
    waits: dict[str, Wait] = {}


class Lifecycles:
    """Counts the states, waits and endings that events tell of. Its caller holds the metrics' lock."""

    def __init__(self, registry: Registry, tally: Tally, now: int) -> None:
        self.tally = tally
        self._registry = registry
        self._recently_ended: Recent[tuple[str, str], None] = Recent(_REMEMBERED_ENDINGS)
        specs = catalogue.events().values()
        self._final = frozenset(spec.name for spec in specs if spec.final)
        self._states = {(spec.entity, spec.state) for spec in specs if spec.state and spec.entity in _GAUGES}
        self._followed = pa.array(_FOLLOWED)
        self._start_at_zero(now)

    def ingest(self, batch: Batch, now: int) -> None:
        events, names = batch.events, batch.names
        self._count_events(events, now)
        if any(name in self._final for name in names if name.startswith("task.")):
            sums = [each for block in batch.blocks for each in tasks.decode_sums(block.attempts)]
            sums += tasks.sum_up(blocks.outside(batch.blocks, events) if batch.blocks else events)
            for state, count in tasks.count(self._registry, sums, now).items():
                self._count_ended("task", state, count)
        if any(name.partition(".")[0] in _FOLLOWED for name in names):
            for event in (
                events.select(_COLUMNS).filter(pc.is_in(events["entity"], self._followed)).to_pylist()
            ):
                self._follow(event, now)

    def retire(self, writers: set[str]) -> None:
        """A queue goes with its owner."""
        waits = self.tally.waits
        for key in [key for key, wait in waits.items() if wait.entity == "queue" and wait.writer in writers]:
            del waits[key]

    def gauges(self, open_now: Mapping[tuple[str, str], int]) -> Iterator[tuple[str, Labels, float]]:
        for entity, state in sorted(self._states):
            count = open_now.get((entity, state), 0) + self.tally.ended.get(entity, {}).get(state, 0)
            yield _GAUGES[entity], (("state", state),), count
        waiting = Counter(
            {(entity, why): 0 for entity in _WAITERS for why in ("INFEASIBLE", "RESOURCES_BUSY")}
        )
        waiting.update((wait.entity, wait.reason) for wait in self.tally.waits.values())
        for (entity, reason), count in waiting.items():
            yield "obsray_waiting", (("entity", entity), ("reason", reason)), count

    def _start_at_zero(self, now: int) -> None:
        count = self._registry.count
        for reason in _NODE_ENDINGS:
            count("obsray_node_deaths_total", (("reason", reason),), 0, now)
        for reason in _WORKER_ENDINGS:
            count("obsray_worker_deaths_total", (("reason", reason),), 0, now)
        for reason in _TASK_FAILURES:
            for will_retry in ("false", "true"):
                count("obsray_task_failures_total", (("reason", reason), ("will_retry", will_retry)), 0, now)
        for reason in ("conflict", "limit"):
            count("obsray_metric_points_dropped_total", (("reason", reason),), 0, now)

    def _count_events(self, events: pa.Table, now: int) -> None:
        kinds = pc.value_counts(pc.binary_join_element_wise(events["entity"], events["severity"], " "))
        for kind in kinds.to_pylist():
            entity, _, severity = (kind["values"] or "unknown info").rpartition(" ")
            labels = (("entity", entity), ("severity", severity))
            self._registry.count("obsray_events_total", labels, kind["counts"], now)
        lag = max(now - pc.min(events["time"]).as_py(), 0) / 1e9
        family, series = self._registry.series("obsray_event_lag_seconds", (), now)
        series.counts[bisect_left(family.definition.buckets, lag)] += 1
        series.value += lag

    def _follow(self, event: dict[str, Any], now: int) -> None:
        name, entity, key = event["name"], event["entity"], event["entity_id"]
        reason = event["reason"] or "UNKNOWN"
        if entity in _WAITERS and key:
            if name.endswith(".waiting"):
                self.tally.waits[key] = Wait(entity, reason, event["writer"])
            elif event["state"]:
                self.tally.waits.pop(key, None)
        if name in ("actor.alive", "actor.restarting"):
            labels = (("label", (event["label"] or "unknown")[:MAX_LABEL_LENGTH]),)
            self._registry.count("obsray_actor_restarts_total", labels, name == "actor.restarting", now)
        # An observed ending can follow an inferred one, and a restarted GCS can repeat its last.
        if name in self._final and (entity, key) not in self._recently_ended:
            self._recently_ended.put((entity, key), None)
            self._count_ended(entity, event["state"], 1)
            if entity in ("node", "worker"):
                self._registry.count(f"obsray_{entity}_deaths_total", (("reason", reason),), 1, now)

    def _count_ended(self, entity: str, state: str, count: int) -> None:
        states = self.tally.ended.setdefault(entity, {})
        states[state] = states.get(state, 0) + count
