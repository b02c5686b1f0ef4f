"""What readers of history are given. Times are Unix nanoseconds; `to_dict` writes them as ISO 8601."""

import functools
import time
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import pyarrow as pa

_decode_lines = msgspec.json.Decoder().decode_lines


class HistoryError(Exception):
    """History is missing, or cannot be read."""


class QueryError(HistoryError, ValueError):
    """A filter, an id or a statement cannot be used as it was given."""


@functools.lru_cache(256)
def _iso_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def iso(nanoseconds: int) -> str:
    second, fraction = divmod(nanoseconds, 10**9)
    return f"{_iso_second(second)}.{fraction:09d}Z"


class Event(msgspec.Struct, gc=False):
    cursor: int
    id: str
    time: int
    name: str
    severity: str
    source: str
    inferred: bool
    entity: str
    entity_id: str | None = None
    label: str | None = None
    attempt: int | None = None
    state: str | None = None
    reason: str | None = None
    message: str | None = None
    caused_by: str | None = None
    job_id: str | None = None
    node_id: str | None = None
    worker_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    attributes: dict[str, Any] = {}

    @property
    def writer(self) -> str:
        return self.id.rpartition(":")[0]

    @property
    def seq(self) -> int:
        return int(self.id.rpartition(":")[2])

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "time": iso(self.time)}


class Log(msgspec.Struct, gc=False):
    cursor: int
    id: str
    time: int
    body: str
    stream: str
    severity: str
    source: str
    job_id: str | None = None
    node_id: str | None = None
    worker_id: str | None = None
    task_id: str | None = None
    attempt: int | None = None
    actor_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    attributes: dict[str, Any] = {}

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "time": iso(self.time)}


class AttemptTimes(msgspec.Struct, gc=False):
    """The times among the attributes of a task's final event."""

    submitted: int | None = None
    started: int | None = None
    ended: int | None = None


class Transition(msgspec.Struct, gc=False):
    state: str
    time: int
    reason: str | None
    name: str
    event_id: str

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "time": iso(self.time)}


class Repeat(msgspec.Struct, gc=False):
    """One warning, and how often it was given."""

    name: str
    reason: str | None
    message: str | None
    count: int
    first: int
    last: int

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "first": iso(self.first), "last": iso(self.last)}


class Record(msgspec.Struct, kw_only=True):
    """All the events of one entity, or of one attempt of a task, as one."""

    entity: str
    entity_id: str
    """Empty for events that are of no entity."""
    label: str | None = None
    attempt: int | None = None
    state: str | None = None
    reason: str | None = None
    message: str | None = None
    inferred: bool = False
    job_id: str | None = None
    node_id: str | None = None
    started: int
    ended: int | None = None
    transitions: list[Transition] = []
    attributes: dict[str, Any] = {}
    worker_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    severity: str = "info"
    caused_by: str | None = None
    event_id: str = ""
    """The event that decides the state, reason and message."""
    last: str = ""
    """That event's name."""
    cursor: int = 0
    """Where its first stored event is."""
    writer: str = ""
    """Who wrote the first event of its life: for a task, the owner."""
    open: bool = False
    repeats: list[Repeat] = []

    def to_dict(self) -> dict[str, Any]:
        return {
            **msgspec.structs.asdict(self),
            "entity_id": self.entity_id or None,
            "started": iso(self.started),
            "ended": None if self.ended is None else iso(self.ended),
            "transitions": [transition.to_dict() for transition in self.transitions],
            "repeats": [repeat.to_dict() for repeat in self.repeats],
        }


def _column(table: "pa.Table", field: str) -> list[Any]:
    if field == "id":
        pairs = zip(table["writer"].to_pylist(), table["seq"].to_pylist(), strict=True)
        return [f"{writer}:{seq}" for writer, seq in pairs]
    values: list[Any] = table[field].to_pylist()
    if field == "attributes":
        return _decode_lines("\n".join([text or "{}" for text in values]))
    return values


def events_of(table: "pa.Table") -> list[Event]:
    return list(map(Event, *(_column(table, field) for field in Event.__struct_fields__)))


def logs_of(table: "pa.Table") -> list[Log]:
    return list(map(Log, *(_column(table, field) for field in Log.__struct_fields__)))
