"""The node's gauges, set about once a second."""

import collections

from obsray.base import procfs, resources
from obsray.runtime.objects.store import ObjectStore
from obsray.runtime.raylet.core import RayletCore
from obsray.runtime.raylet.worker_pool import WorkerPool
from obsray.telemetry import metrics
from obsray.wire.messages.control import Backlog

_MIB = 1 << 20


class Gauges:
    """Sets the node's gauges, and remembers their values so that only changes are written.

    Only the raylet's loop touches it.
    """

    def __init__(self, core: RayletCore, pool: WorkerPool, store: ObjectStore) -> None:
        self._core, self._pool, self._store = core, pool, store
        self._cpus = procfs.cpu_count()
        self._ticks = procfs.cpu_ticks()
        self._last: dict[tuple[object, ...], float] = {}
        for verb in ("spilled", "restored", "transferred"):
            metrics.instrument(f"obsray_object_{verb}_bytes_total").add(0, {"node_id": core.view.node_id})

    def update(self, backlog: list[Backlog], memory_used: int, memory_limit: int) -> None:
        view, store = self._core.view, self._store
        for name, total in view.total.items():
            if not name.startswith("node:"):
                used = max(0, total - view.available.get(name, 0))
                self._set("obsray_resources", total / resources.UNIT, resource=name, state="total")
                self._set("obsray_resources", used / resources.UNIT, resource=name, state="used")
        demand = collections.Counter[str]()
        for entry in backlog:
            demand[entry.reason] += entry.count
        for reason in ("RESOURCES_BUSY", "INFEASIBLE", "PLACEMENT_GROUP", "JOB_LIMIT"):
            self._set("obsray_demand", demand[reason], reason=reason)
        self._set("obsray_object_store_bytes", store.allocator.capacity, state="capacity")
        self._set("obsray_object_store_bytes", store.allocator.used, state="used")
        self._set("obsray_object_store_bytes", store.spilled_bytes, state="spilled")
        self._set("obsray_objects", len(store.copies))
        leased = sum(worker.lease is not None for worker in self._pool.workers.values())
        self._set("obsray_workers", leased, state="leased")
        self._set("obsray_workers", len(self._pool.workers) - leased, state="idle")
        # Rounded, so that an idle node has nothing new to write.
        self._set("obsray_node_memory_bytes", memory_used // (16 * _MIB) * 16 * _MIB, state="used")
        self._set("obsray_node_memory_bytes", memory_limit, state="limit")
        self._set("obsray_node_cpus", self._cpus)
        before, self._ticks = self._ticks, procfs.cpu_ticks()
        busy, total = (now - then for now, then in zip(self._ticks, before, strict=True))
        self._set("obsray_node_cpu_utilization_ratio", round(busy / max(total, 1) * 20) / 20)

    def _set(self, name: str, value: float, **labels: str) -> None:
        key = (name, *labels.values())
        if self._last.get(key) != value:
            self._last[key] = value
            metrics.instrument(name).set(value, {"node_id": self._core.view.node_id, **labels})
