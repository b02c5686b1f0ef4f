"""A deployment's own metrics. They are `obsray.util.metrics`, labelled with the replica that made them."""

from collections.abc import Mapping
from typing import Self

from obsray.serve import context
from obsray.telemetry.metrics import Series
from obsray.telemetry.records import MetricDefinition
from obsray.util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]


class _OfReplica(metrics.Metric):
    """Adds the tags `deployment`, `replica` and `application`, and fills in `route` if that is a tag key."""

    def __init__(self, name: str, definition: MetricDefinition, tag_keys: tuple[str, ...] | None) -> None:
        replica = context.local_replica.get() or context.replica
        self._own_tags: dict[str, str] = {}
        if replica is not None and isinstance(tag_keys, tuple | None):
            self._own_tags = {
                "deployment": replica.deployment, "replica": replica.replica_tag, "application": replica.app_name,
            }  # fmt: skip
            self._check_free(tag_keys or ())
            tag_keys = (*self._own_tags, *(tag_keys or ()))
        super().__init__(name, definition, tag_keys)
        self.set_default_tags({})

    def _check_free(self, keys: tuple[str, ...]) -> None:
        for key in keys:
            if key in self._own_tags:
                raise ValueError(
                    f"The tag {key!r} is reserved: Serve sets it on each of a replica's metrics."
                )

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Self:
        self._check_free(tuple(default_tags))
        return super().set_default_tags({**default_tags, **self._own_tags})

    def _series(self, tags: Mapping[str, str] | None) -> Series:
        if "route" in self._tag_keys:
            request = context.request.get()
            tags = {"route": request.route if request else "", **(tags or {})}
        return super()._series(tags)


class Counter(metrics.Counter, _OfReplica):
    """A total that only rises."""


class Gauge(metrics.Gauge, _OfReplica):
    """A value that is set."""


class Histogram(metrics.Histogram, _OfReplica):
    """Counts values by bucket."""
