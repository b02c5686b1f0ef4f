"""OTLP spans: one for each task attempt, made from its final event alone, and those that were recorded."""

import functools
import hashlib
import struct
from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa

from obsray.aggregator.export import bulk, columns, wire
from obsray.aggregator.export.resource import Resources
from obsray.history.model import AttemptTimes

_TRACE, _SPAN, _PARENT, _NAME, _KIND, _START, _END = 1, 2, 4, 5, 6, 7, 8
_ATTRIBUTES, _EVENTS, _LINKS, _STATUS = 9, 11, 13, 15
_INTERNAL, _ERROR = 1, 2
_SAMPLED = b"\x85\x01" + (1).to_bytes(4, "little")  # Field 16, the trace flags.

_FROM, _TO = wire.time_head(_START), wire.time_head(_END)
_WAIT, _RUN, _CPU = (
    wire.double_head(_ATTRIBUTES, f"obsray.{part}_seconds") for part in ("wait", "run", "cpu")
)
_RUNNING = wire.field(_EVENTS, wire.text(2, "obsray.task.running") + wire.time(1, 0))[:-8]
_used_cpu = struct.Struct(f"<{len(_CPU)}sd").pack
_waited = struct.Struct(f"<cqcq{len(_WAIT)}sd").pack
_waited_and_ran = struct.Struct(f"<cqcq{len(_WAIT)}sd{len(_RUN)}sd{len(_RUNNING)}sq").pack
_LINK_TRACE, _LINK_SPAN = wire.field_head(_LINKS, 28) + wire.field_head(1, 16), wire.field_head(2, 8)

_ATTEMPT = ("node_id", "label", "attempt", "state", "reason", "message", "job_id", "worker_id", "inferred")
_RECORDED = ("source", "node_id", "scope", "name", "kind", "status", "status_message", "job_id")


class _Ending(AttemptTimes):
    """What a span needs of a final event's attributes."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    parent_span: str | None = None
    actor: str | None = None
    links: list[tuple[Any, Any]] | None = None
    error_type: str | None = None
    will_retry: bool | None = None


_ENDINGS = msgspec.json.Decoder(list[_Ending])


def encode_attempts(table: pa.Table, resources: Resources) -> bytes:
    variants, which = columns.variants(table, _ATTEMPT)
    endings: list[_Ending] = columns.json(table, "attributes", decoder=_ENDINGS)
    failed = [variant["state"] == "FAILED" for variant in variants]
    failures = [
        _failure(ending, variants[index]) if failed[index] else b""
        for ending, index in zip(endings, which, strict=True)
    ]
    places = [(variant["node_id"],) for variant in variants]
    actors = [ending.actor.encode() if ending.actor else b"" for ending in endings]
    spans = bulk.join(
        *_identity(table, [ending.parent_span or "" for ending in endings]),
        map(list(map(_attempt_part, variants)).__getitem__, which),
        *bulk.text_pairs(_ATTRIBUTES, "obsray.task_id", columns.texts(table, "entity_id")),
        *bulk.text_pairs(_ATTRIBUTES, "obsray.actor_id", actors, optional=True),
        map(_timing, endings, columns.values(table, "time")),
        map(_consumed, endings),
        [_links(ending.links) if ending.links else b"" for ending in endings],
        failures,
    )
    return bulk.request(
        map(places.__getitem__, which), spans, lambda node: (resources("worker", node), "obsray.tasks")
    )


def encode_recorded(table: pa.Table, resources: Resources) -> bytes:
    variants, which = columns.variants(table, _RECORDED)
    places = [(variant["source"], variant["node_id"], variant["scope"] or "") for variant in variants]
    where = [{"obsray.job_id": each["job_id"], "obsray.node_id": each["node_id"]} for each in variants]
    spans = bulk.join(
        *_identity(table, columns.texts(table, "parent_span_id")),
        map(list(map(_recorded_part, variants)).__getitem__, which),
        [
            wire.time(_START, start) + wire.time(_END, max(start, end))
            for start, end in columns.rows(table, "started", "time")
        ],
        [
            wire.present(_ATTRIBUTES, where[i] | own)
            for i, own in zip(which, columns.json(table, "attributes"), strict=True)
        ],
        map(_events, columns.json(table, "events", b"[]")),
        map(_links, columns.json(table, "links", b"[]")),
    )
    return bulk.request(
        map(places.__getitem__, which), spans, lambda source, node, scope: (resources(source, node), scope)
    )


def _identity(table: pa.Table, parents: list[Any]) -> list[bulk.Column]:
    parts = bulk.fields(_PARENT, bulk.raw_ids(parents, 8), optional=True)
    for number, name, size in ((_TRACE, "trace_id", 16), (_SPAN, "span_id", 8)):
        ids = bulk.raw_ids(columns.texts(table, name), size)
        if not all(ids):  # A span must have both, so one that lacks them gets its row's hash.
            hashes = (hashlib.blake2b(uid, digest_size=size).digest() for uid in columns.uids(table))
            ids = [given or hashed for given, hashed in zip(ids, hashes, strict=True)]
        parts += bulk.fields(number, ids)
    return parts


def _timing(ending: _Ending, time: int) -> bytes:
    """From submission to the end, with a mark where it began to run. Two machines' clocks may disagree."""
    started, end = ending.started, ending.ended or time
    start = ending.submitted or started or end
    if not started:
        return _waited(_FROM, start, _TO, max(start, end), _WAIT, max(0, end - start) / 1e9)
    start, end = start if start < started else started, end if end > started else started
    wait, run = (started - start) / 1e9, (end - started) / 1e9
    return _waited_and_ran(_FROM, start, _TO, end, _WAIT, wait, _RUN, run, _RUNNING, started)


def _consumed(ending: _Ending) -> bytes:
    cpu = b"" if ending.cpu_seconds is None else _used_cpu(_CPU, ending.cpu_seconds)
    return cpu + _peak(ending.peak_memory_bytes)


@functools.lru_cache(1024)
def _peak(size: int | None) -> bytes:
    return wire.present(_ATTRIBUTES, {"obsray.peak_memory_bytes": size})


def _attempt_part(event: dict[str, Any]) -> bytes:
    attributes = {
        f"obsray.{key}": value for key, value in event.items() if key != "message" and value is not False
    }
    opening = wire.text(_NAME, event["label"] or "task") + wire.enum(_KIND, _INTERNAL) + _SAMPLED
    return opening + wire.present(_ATTRIBUTES, attributes)


def _failure(ending: _Ending, event: dict[str, Any]) -> bytes:
    attributes = {"error.type": ending.error_type or event["reason"], "obsray.will_retry": ending.will_retry}
    return wire.present(_ATTRIBUTES, attributes) + _status(_ERROR, event["message"] or event["reason"])


def _recorded_part(span: dict[str, Any]) -> bytes:
    status = _status(span["status"], span["status_message"]) if span["status"] else b""
    return wire.text(_NAME, span["name"]) + wire.enum(_KIND, span["kind"] or _INTERNAL) + _SAMPLED + status


def _status(code: int, message: str | None) -> bytes:
    return wire.field(_STATUS, wire.text(2, message or "") + wire.enum(3, code))


def _events(events: Iterable[tuple[int, str, dict[str, Any] | None]]) -> bytes:
    parts = (
        wire.time(1, time) + wire.text(2, name) + wire.pairs(3, more or {}) for time, name, more in events
    )
    return b"".join([wire.field(_EVENTS, part) for part in parts])


def _links(links: Iterable[tuple[Any, Any]]) -> bytes:
    parts: list[bytes] = []
    for trace_id, span_id in links:
        if (trace := wire.raw_id(trace_id, 16)) and (span := wire.raw_id(span_id, 8)):
            parts += (_LINK_TRACE, trace, _LINK_SPAN, span)
    return b"".join(parts)
