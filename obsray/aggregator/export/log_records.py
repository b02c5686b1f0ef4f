"""Events and log lines as OTLP log records. A record depends on its row alone, so a repeat is identical."""

from itertools import repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.aggregator.export import bulk, columns, fitting, wire
from obsray.aggregator.export.resource import Resources
from obsray.telemetry.recorder import clip

_TIME, _LEVEL, _LEVEL_TEXT, _BODY, _ATTRIBUTES = 1, 2, 3, 5, 6
_TRACE, _SPAN, _OBSERVED, _EVENT_NAME = 9, 10, 11, 12
_LEVELS = {"debug": (5, "DEBUG"), "info": (9, "INFO"), "warning": (13, "WARN"), "error": (17, "ERROR")}

# Many rows of a batch agree in these columns, and each combination is encoded once.
_EVENT = (
    "source", "node_id", "name", "severity", "entity", "state", "label", "attempt", "reason", "message",
    "caused_by", "job_id", "worker_id", "inferred",
)  # fmt: skip
_LINE = ("source", "node_id", "stream", "severity", "job_id", "worker_id", "task_id", "attempt", "actor_id")
_OURS = frozenset({"log.record.uid", "log.iostream", "event.name", *(f"obsray.{name}" for name in _LINE)})


def encode_events(table: pa.Table, resources: Resources) -> bytes:
    variants, which = columns.variants(table, _EVENT)
    attributes = columns.json(table, "attributes")
    exceptions = [
        _exception(each, variants[index]["message"]) if "traceback" in each or "error_type" in each else b""
        for each, index in zip(attributes, which, strict=True)
    ]
    attributes = _fitted(attributes, table["attributes"])
    places = [(variant["source"], variant["node_id"]) for variant in variants]
    records = bulk.join(
        *_identity(table),
        map(list(map(_event_part, variants)).__getitem__, which),
        *bulk.int_pairs(_ATTRIBUTES, "obsray.cursor", columns.values(table, "cursor")),
        *bulk.text_pairs(_ATTRIBUTES, "obsray.entity_id", columns.texts(table, "entity_id"), optional=True),
        *bulk.headed(bulk.maps(attributes), _attributes_head, optional=True),
        exceptions,
    )
    return bulk.request(
        map(places.__getitem__, which), records, lambda *at: (resources(*at), "obsray.events")
    )


def encode_lines(table: pa.Table, resources: Resources) -> bytes:
    variants, which = columns.variants(table, _LINE)
    given = [
        {key: each[key] for key in each if key not in _OURS} for each in columns.json(table, "attributes")
    ]
    own = [
        wire.pairs(_ATTRIBUTES, fitting.with_usable_keys(each)) if each else b""
        for each in _fitted(given, table["attributes"])
    ]
    places = [(variant["source"], variant["node_id"]) for variant in variants]
    records = bulk.join(
        *_identity(table),
        map(list(map(_line_part, variants)).__getitem__, which),
        *bulk.fields(_BODY, bulk.join(*bulk.fields(1, columns.texts(table, "body")))),
        own,
    )
    return bulk.request(map(places.__getitem__, which), records, lambda *at: (resources(*at), "obsray.logs"))


def _fitted(attributes: list[dict[str, Any]], texts: pa.ChunkedArray) -> list[dict[str, Any]]:
    """A quick look at their JSON spares ordinary batches a walk through each record."""
    most = pc.max(pc.count_substring(texts, ":")).as_py() or 0
    plain = (
        pc.all(pc.string_is_ascii(texts), min_count=0).as_py()
        and not pc.any(pc.match_substring(texts, "\\u")).as_py()
    )
    return attributes if plain and most <= fitting.MAX_VALUES else list(map(fitting.fitted, attributes))


def _identity(table: pa.Table) -> list[bulk.Column]:
    """The observed time is the record's own: Loki drops a repeat only if that is the same too."""
    times = bulk.fixed("q", columns.values(table, "time"))
    return [
        repeat(wire.time_head(_TIME)), times, repeat(wire.time_head(_OBSERVED)), times,
        *bulk.fields(_TRACE, bulk.raw_ids(columns.texts(table, "trace_id"), 16), optional=True),
        *bulk.fields(_SPAN, bulk.raw_ids(columns.texts(table, "span_id"), 8), optional=True),
        *bulk.text_pairs(_ATTRIBUTES, "log.record.uid", columns.uids(table)),
    ]  # fmt: skip


def _attributes_head(size: int) -> bytes:
    return wire.map_head(_ATTRIBUTES, "obsray.attributes", size)


def _severity(name: str) -> bytes:
    number, text = _LEVELS.get(name, _LEVELS["info"])
    return wire.enum(_LEVEL, number) + wire.text(_LEVEL_TEXT, text)


def _event_part(event: dict[str, Any]) -> bytes:
    name = event.pop("name")
    subject, _, happened = name.partition(".")
    if subject != "user":
        happened = f"{event['label'] or subject} {happened}"
    attributes = {"event.name": f"obsray.{name}", **{f"obsray.{key}": value for key, value in event.items()}}
    return (
        _severity(event["severity"])
        + wire.field(_BODY, wire.any_value(event["message"] or happened))
        + wire.text(_EVENT_NAME, f"obsray.{name}")
        + wire.present(_ATTRIBUTES, attributes)
    )


def _exception(attributes: dict[str, Any], message: str | None) -> bytes:
    conventional = {
        "exception.type": attributes.get("error_type"),
        # Loki discards a record whose attributes pass 64 KB, and the whole message is there already.
        "exception.message": message and clip(message, 2000),
        "exception.stacktrace": attributes.get("traceback"),
    }
    return wire.present(_ATTRIBUTES, conventional)


def _line_part(line: dict[str, Any]) -> bytes:
    severity = line.pop("severity")
    attributes = {f"obsray.{key}": value for key, value in line.items()}
    if line["stream"] in ("stdout", "stderr"):
        attributes["log.iostream"] = line["stream"]
    return _severity(severity) + wire.present(_ATTRIBUTES, attributes)
