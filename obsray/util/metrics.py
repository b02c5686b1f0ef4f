"""Counters, gauges and histograms of a program's own, merged across the cluster."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, Self

from obsray.telemetry import metrics
from obsray.telemetry.metrics import Instrument, Series, flush, instrument
from obsray.telemetry.records import MetricDefinition

__all__ = ["Counter", "Gauge", "Histogram", "Instrument", "Metric", "Series", "flush", "instrument"]

_NAME = re.compile(r"[A-Za-z_:][A-Za-z0-9_:./-]{0,254}")
_MERGES = ("last", "sum", "max", "min")
_REMEMBERED_SERIES = 1000


class Metric:
    """The name, tag keys and default tags that every kind of metric has. Any thread may use it."""

    def __init__(self, name: str, definition: MetricDefinition, tag_keys: tuple[str, ...] | None) -> None:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name[:300]!r} is not a metric name: start with a letter, "
                "and use up to 255 letters, digits and underscores."
            )
        tag_keys = () if tag_keys is None else tag_keys
        if not isinstance(tag_keys, tuple):
            raise TypeError(f"tag_keys is a {type(tag_keys).__name__}; give a tuple, such as ('model',).")
        if not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"Each of tag_keys must be a str: {tag_keys!r}")
        if len(tag_keys) > metrics.MAX_LABELS:
            raise ValueError(f"A metric takes at most {metrics.MAX_LABELS} tag keys, not {len(tag_keys)}.")
        self._instrument = metrics.user_instrument(name, definition)
        self._tag_keys = tag_keys
        self._default_tags: dict[str, str] = {}
        self._known: dict[tuple[tuple[str, str], ...], Series] = {}

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Self:
        """Values for the tags that a call leaves out."""
        self._check(default_tags)
        if unknown := [key for key in default_tags if key not in self._tag_keys]:
            raise ValueError(
                f"{unknown} is not among the tag keys of {self._instrument.name}: {self._tag_keys}"
            )
        self._default_tags, self._known = dict(default_tags), {}
        return self

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._instrument.name,
            "description": self._instrument.definition.doc,
            "tag_keys": self._tag_keys,
            "default_tags": dict(self._default_tags),
        }

    def _series(self, tags: Mapping[str, str] | None) -> Series:
        given = tuple(tags.items()) if tags else ()
        try:
            return self._known[given]
        except (KeyError, TypeError):
            self._check(tags or {})
        values = self._default_tags | dict(given)
        if missing := [key for key in self._tag_keys if key not in values]:
            raise ValueError(f"{self._instrument.name} has no value for the tags {missing}.")
        if len(self._known) >= _REMEMBERED_SERIES:
            self._known = {}
        series = self._known[given] = self._instrument.labels({key: values[key] for key in self._tag_keys})
        return series

    @staticmethod
    def _check(tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if not isinstance(value, str):
                raise TypeError(f"The value of the tag {key!r} must be a str, not a {type(value).__name__}.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}


def _require_number(value: object) -> None:
    if type(value) not in (int, float) and not isinstance(value, Real):
        raise TypeError(f"A metric's value must be an int or a float, not a {type(value).__name__}.")


class Counter(Metric):
    """A total that only rises, and keeps what processes added before they died."""

    def __init__(self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None) -> None:
        super().__init__(name, MetricDefinition("counter", doc=description[:1000]), tag_keys)

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        _require_number(value)
        if not 0 < value < math.inf:
            raise ValueError(f"A counter rises by a finite value above 0, not by {value}.")
        self._series(tags).add(value)


class Gauge(Metric):
    """A value that is set. `merge` says how the values of several live processes become one."""

    def __init__(
        self,
        name: str,
        description: str = "",
        tag_keys: tuple[str, ...] | None = None,
        *,
        merge: Literal["last", "sum", "max", "min"] = "last",
    ) -> None:
        if merge not in _MERGES:
            raise ValueError(f"merge is one of {', '.join(_MERGES)}, not {merge!r}.")
        super().__init__(name, MetricDefinition("gauge", doc=description[:1000], merge=merge), tag_keys)

    def set(self, value: float | None, tags: Mapping[str, str] | None = None) -> None:
        """`None` records nothing."""
        if value is not None:
            _require_number(value)
            self._series(tags).set(value)


class Histogram(Metric):
    """Counts values by bucket. Each boundary is the largest value of its bucket."""

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        if boundaries is None or not 0 < len(boundaries) <= metrics.MAX_BUCKETS:
            raise ValueError(
                f"A histogram needs 1 to {metrics.MAX_BUCKETS} boundaries, such as [0.1, 1, 10]."
            )
        if not all(0 < bound < math.inf for bound in boundaries):
            raise ValueError(f"Each boundary must be finite and above 0: {boundaries}")
        buckets = tuple(sorted({float(bound) for bound in boundaries}))
        super().__init__(
            name, MetricDefinition("histogram", doc=description[:1000], buckets=buckets), tag_keys
        )
        self.boundaries = list(boundaries)

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        _require_number(value)
        if not math.isfinite(value):
            raise ValueError(f"A histogram takes finite values, not {value}.")
        self._series(tags).observe(value)

    @property
    def info(self) -> dict[str, Any]:
        return super().info | {"boundaries": self.boundaries}
