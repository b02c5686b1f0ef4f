"""Who holds which resources, and how much work was done when, computed from events."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.dashboard import drawing
from obsray.explain.evidence import Evidence, Record

BUCKETS = 90

Points = list[tuple[float, float]]


def visible(resources: Mapping[str, float] | None) -> dict[str, float]:
    """Without the resources that only name a node, or that nobody asks for."""
    return {
        name: quantity
        for name, quantity in (resources or {}).items()
        if quantity and not name.startswith("node:") and name != "object_store_memory"
    }


def held(evidence: Evidence) -> dict[str | None, Counter[str]]:
    """For each node. What runs inside a placement group is counted once, in the group's bundles."""
    used: dict[str | None, Counter[str]] = defaultdict(Counter)
    for group in evidence.records("placement_group", states=["CREATED"], limit=None):
        nodes, bundles = group.attributes.get("bundle_nodes") or (), group.attributes.get("bundles") or ()
        for node_id, bundle in zip(nodes, bundles, strict=False):
            used[node_id].update(bundle)
    for holder in [*evidence.running(), *evidence.records("actor", states=["ALIVE"], limit=None)]:
        if not holder.attributes.get("placement_group") and not holder.attributes.get("actor"):
            resources = dict(holder.attributes.get("resources") or {})
            if holder.entity_id in evidence.blocked():
                resources.pop("CPU", None)
            used[holder.node_id].update(resources)
    return used


class Buckets(NamedTuple):
    """Equal stretches of time."""

    start: int
    width: int
    number: int
    end: int

    @classmethod
    def between(cls, start: int, end: int) -> "Buckets":
        width = drawing.time_step(max(end - start, 10**8) / BUCKETS)
        start -= start % width
        return cls(start, width, max(end - start, 0) // width + 1, end)

    def _tally(self, times: pa.ChunkedArray) -> Iterable[tuple[int, int, int]]:
        """A bucket, its events, and the sum of their offsets into it. Earlier ones count at the start."""
        offsets = pc.max_element_wise(pc.subtract(times, self.start), 0)
        bucket = pc.divide(offsets, self.width)
        within = pc.cast(pc.subtract(offsets, pc.multiply(bucket, self.width)), pa.float64(), safe=False)
        table = pa.table({"bucket": bucket, "within": within})
        rows = table.group_by("bucket").aggregate([("within", "count"), ("within", "sum")]).to_pylist()
        return (
            (row["bucket"], row["within_count"], row["within_sum"])
            for row in rows
            if row["bucket"] < self.number
        )

    def _points(self, values: Iterable[float]) -> Points:
        """For a chart of steps: the last value lasts until the end."""
        points: Points = [(self.start + index * self.width, value) for index, value in enumerate(values)]
        return [*points, (self.start + self.number * self.width, points[-1][1])]

    def counts(self, times: pa.ChunkedArray) -> Points:
        tallies = self._tally(times.filter(pc.greater_equal(times, self.start)))
        counts = {bucket: events for bucket, events, _ in tallies}
        return self._points(counts.get(index, 0) for index in range(self.number))

    def per_second(self, times: pa.ChunkedArray) -> Points:
        """The last bucket is only partly over, which would look like a fall."""
        elapsed = max(self.end - self.start - (self.number - 1) * self.width, self.width / 4)
        widths = [*[self.width] * (self.number - 1), elapsed, elapsed]
        return [(time, n * 1e9 / width) for (time, n), width in zip(self.counts(times), widths, strict=True)]

    def mean_open(self, opened: pa.ChunkedArray, closed: pa.ChunkedArray) -> Points:
        """How many intervals were open, on average, in each bucket."""
        change, unspent = [0] * self.number, [0.0] * self.number
        for sign, times in ((1, opened), (-1, closed)):
            for bucket, events, offsets in self._tally(times):
                change[bucket] += sign * events
                unspent[bucket] += sign * offsets / self.width
        levels = zip(itertools.accumulate(change), unspent, strict=True)
        return self._points(max(round(level - part, 2), 0) for level, part in levels)

    def level(self, records: Iterable[Record], resource: str) -> Points:
        """The resource that these nodes or actors have between them while they are ALIVE."""
        changes: Counter[int] = Counter({self.start: 0, self.start + self.number * self.width: 0})
        for record in records:
            quantity = (record.attributes.get("resources") or {}).get(resource, 0)
            alive = False
            for step in record.transitions:
                if alive != (step.state in ("ALIVE", "DRAINING")) and step.time < self.end:
                    alive = not alive
                    changes[max(step.time, self.start)] += quantity if alive else -quantity
        times = sorted(changes)
        return list(zip(times, itertools.accumulate(changes[time] for time in times), strict=True))
