"""The columns of the stored tables. `docs/history.md` describes them for users."""

import functools

import pyarrow as pa

from obsray.telemetry.records import SampleRecord, UsageRecord

_COUNTS = (
    "stack_id pid running calls memory_bytes child_memory_bytes shared_bytes read_bytes write_bytes threads "
    "children gpu_memory_bytes count"
)
_AMOUNTS = (
    "seconds cpu_seconds waiting_seconds runnable_seconds throttled_seconds cpus_reserved gpus_reserved "
    "stuck_seconds gpu_utilization amount le level"
)
_TYPES = {
    "cursor": pa.int64(), "time": pa.int64(), "seq": pa.int64(), "started": pa.int64(),
    "attempt": pa.int32(), "kind": pa.int32(), "status": pa.int32(),
    "inferred": pa.bool_(), "corrects": pa.bool_(),
    **dict.fromkeys(_COUNTS.split(), pa.int64()), **dict.fromkeys(_AMOUNTS.split(), pa.float64()),
}  # fmt: skip
TIMES = ("time", "started")
TIMESTAMP = pa.timestamp("ns", "UTC")


def _schema(names: str) -> pa.Schema:
    columns = f"cursor time writer seq source {names}".split()
    return pa.schema([(name, _TYPES.get(name, pa.string())) for name in columns])


SCHEMAS = {
    "events": _schema(
        "name entity state severity entity_id label attempt job_id node_id worker_id trace_id span_id "
        "reason message caused_by attributes inferred corrects"
    ),
    "logs": _schema(
        "node_id body stream severity job_id worker_id task_id attempt actor_id trace_id span_id attributes"
    ),
    "spans": _schema(
        "node_id started name trace_id span_id parent_span_id kind status status_message scope attributes "
        "events links job_id"
    ),
    "stacks": _schema("stack_id frames"),
    "samples": _schema(" ".join(["node_id", *SampleRecord.__struct_fields__[1:]])),
    "usage": _schema(" ".join(["node_id", *UsageRecord.__struct_fields__[1:]])),
    "metrics": _schema("name labels amount count le level"),
}

REPETITIVE = frozenset(
    {"writer", "source", "name", "entity", "state", "severity", "label", "job_id", "node_id", "worker_id"}
    | {"reason", "stream", "scope", "actor_id", "thread", "role", "labels"}
)
"""Columns with few distinct values, which Parquet holds as dictionaries."""
REPETITIVE_NUMBERS = frozenset({"stack_id", "seconds", "cpu_seconds", "waiting_seconds"})
RISING = ("cursor", "time", "seq", "started")


def dated(schema: pa.Schema) -> pa.Schema:
    """The same columns with times as timestamps, as Parquet and SQL have them."""
    return pa.schema([field.with_type(TIMESTAMP) if field.name in TIMES else field for field in schema])


@functools.cache
def empty(table: str) -> pa.Table:
    return SCHEMAS[table].empty_table()
