"""OTLP profiles: for each node, one of wall time and one of CPU time. The signal is alpha, so sinks must ask for it."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import pyarrow as pa

from obsray.aggregator.export.resource import Resources
from obsray.history.readers.stacks import load_stacks
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry.records import Frame

_ATTRIBUTES = {
    "thread": "thread.name",
    **{name: f"obsray.{name}" for name in ("label", "task_id", "attempt", "actor_id", "job_id", "worker_id")},
}
_KINDS = {"wall": "seconds", "cpu": "cpu_seconds"}


class _Dictionary:
    """A request's shared tables. The first entry of each is empty, and stands for none."""

    def __init__(self, message: Any) -> None:
        self._message = message
        self._known: dict[tuple[str, Hashable], int] = {}
        self._strings = {"": 0}
        message.string_table.append("")
        for table in ("mapping", "location", "function", "link", "attribute", "stack"):
            getattr(message, f"{table}_table").add()

    def string(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self._message.string_table.append(text)
        return self._strings[text]

    def attribute(self, key: str, value: str | int) -> int:
        typed = {"int_value" if isinstance(value, int) else "string_value": value}
        return self._entry(
            "attribute", (key, value), lambda: {"key_strindex": self.string(key), "value": typed}
        )

    def stack(self, stack_id: int, frames: tuple[Frame, ...]) -> int:
        return self._entry(
            "stack", stack_id, lambda: {"location_indices": list(map(self._location, frames[::-1]))}
        )

    def _location(self, frame: Frame) -> int:
        name, file = self.string(frame.function), self.string(frame.file)
        fields = {"name_strindex": name, "filename_strindex": file, "start_line": frame.first_line}
        function = self._entry("function", (name, file, frame.first_line), lambda: fields)
        return self._entry(
            "location", frame, lambda: {"lines": [{"function_index": function, "line": frame.line}]}
        )

    def _entry(self, table: str, key: Hashable, fields: Callable[[], dict[str, Any]]) -> int:
        if (table, key) not in self._known:
            entries = getattr(self._message, f"{table}_table")
            entries.add(**fields())
            self._known[table, key] = len(entries) - 1
        return self._known[table, key]


def encode(snapshot: Snapshot, table: pa.Table, resources: Resources) -> bytes:
    from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
        ExportProfilesServiceRequest,
    )

    request: Any = ExportProfilesServiceRequest()
    shared, stacks = _Dictionary(request.dictionary), load_stacks(snapshot, table["stack_id"])
    places: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in table.to_pylist():
        places.setdefault(("driver" if row["source"] == "driver" else "worker", row["node_id"]), []).append(
            row
        )
    for place, rows in places.items():
        attributes = [
            {"key": key, "value": {"string_value": value}} for key, value in resources(*place).items()
        ]
        scope = request.resource_profiles.add(resource={"attributes": attributes}).scope_profiles.add()
        scope.scope.name = "obsray"
        began = min(row["time"] - min(round(row["seconds"] * 1e9), row["time"]) for row in rows)
        for kind, column in _KINDS.items():
            samples = [
                {
                    "stack_index": shared.stack(row["stack_id"], stacks[row["stack_id"]])
                    if row["stack_id"] in stacks
                    else 0,
                    "attribute_indices": [
                        shared.attribute(key, row[name])
                        for name, key in _ATTRIBUTES.items()
                        if row[name] is not None
                    ],
                    "values": [round(row[column] * 1e9)],
                    "timestamps_unix_nano": [row["time"]],
                }
                for row in rows
                if row[column]
            ]
            if samples:
                unit = {"type_strindex": shared.string(kind), "unit_strindex": shared.string("nanoseconds")}
                identity = f"{kind} {rows[0]['writer']}:{rows[0]['seq']} {len(rows)}".encode()
                scope.profiles.add(
                    sample_type=unit, period_type=unit, period=1, samples=samples, time_unix_nano=began,
                    duration_nano=max(row["time"] for row in rows) + 1 - began,
                    profile_id=hashlib.blake2b(identity, digest_size=16).digest(),
                )  # fmt: skip
    return bytes(request.SerializeToString(deterministic=True))
