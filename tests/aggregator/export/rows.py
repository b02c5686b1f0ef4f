"""Stored rows for tests, with no store behind them."""

import hashlib
import json
from functools import partial

import pyarrow as pa

from obsray.aggregator.export import resource
from obsray.history.store.manifest import Manifest, Table
from obsray.history.store.schema import SCHEMAS

T0 = 1_772_360_102_123_456_789
resources = partial(resource.attributes, "c1", env={})


def hex_id(name, size=16):
    return hashlib.blake2b(str(name).encode(), digest_size=size).hexdigest()


def table(kind, rows, first=1):
    filled = []
    for cursor, row in enumerate(rows, first):
        row = {"cursor": cursor, "time": T0, "writer": "ab" * 8, "seq": cursor, "source": "driver", **row}
        texts = {key: json.dumps(row[key]) for key in ("attributes", "events", "links") if row.get(key)}
        filled.append({"node_id": "n1", **row, **texts})
    return pa.Table.from_pylist(filled, SCHEMAS[kind])


def event(name, **fields):
    entity, _, happened = name.partition(".")
    usual = {"state": happened.upper(), "severity": "info", "inferred": False, "corrects": False}
    return {"name": name, "entity": entity, **usual, **fields}


def ending(number, name="task.finished", attributes=None, **fields):
    task_id = hex_id(number)
    times = {"submitted": T0 - 3 * 10**9, "started": T0 - 10**9, "ended": T0 - 5 * 10**8}
    usual = {
        "entity_id": task_id,
        "label": "work",
        "attempt": 0,
        "trace_id": task_id,
        "span_id": task_id[16:],
    }
    return event(name, attributes=times | (attributes or {}), **(usual | fields))


def task(number):
    """An ordinary task's three events."""
    first = {"entity_id": hex_id(number), "label": "work", "attempt": 0, "severity": "debug"}
    return [event("task.submitted", **first), event("task.running", **first), ending(number)]


class Store:
    """Stands in for a snapshot: it has what export uses."""

    def __init__(self):
        self.tables = {kind: table(kind, []) for kind in SCHEMAS}
        self.gone = dict.fromkeys(SCHEMAS, 0)

    def add(self, kind, rows):
        self.tables[kind] = pa.concat_tables([self.tables[kind], table(kind, rows, self.last(kind) + 1)])

    @property
    def manifest(self):
        return Manifest(tables={kind: Table((), self.last(kind), self.gone[kind]) for kind in SCHEMAS})

    def last(self, kind):
        return len(self.tables[kind])

    count = last

    def expired(self, kind):
        return self.gone[kind]

    def read_after(self, kind, cursor, limit):
        return self.tables[kind].slice(max(cursor, self.gone[kind]), limit)
