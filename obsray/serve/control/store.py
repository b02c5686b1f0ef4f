"""The controller's records in the cluster's key-value store, and the writing of their events.

An event is stored with the change that it tells of, then written, then taken out of the record. A new
controller that finds events in a record cannot know whether they were written, so it asks the history.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import msgspec

from obsray.base.tables import Recent
from obsray.experimental import internal_kv
from obsray.serve import wire
from obsray.serve.control import migration
from obsray.serve.control.records import FORMAT, Application, PendingEvent, Recorder, Settings
from obsray.serve.exceptions import RayServeException

_IN_DOUBT = b"events-in-doubt"


class KeyValues(Protocol):
    def keys(self, prefix: bytes) -> list[bytes]: ...
    def get(self, key: bytes) -> bytes | None: ...
    def put(self, key: bytes, value: bytes) -> None: ...
    def delete(self, key: bytes) -> None: ...


class ClusterKeyValues:
    def keys(self, prefix: bytes) -> list[bytes]:
        return list(internal_kv._internal_kv_list(prefix, namespace=wire.NAMESPACE))

    def get(self, key: bytes) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=wire.NAMESPACE)

    def put(self, key: bytes, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, overwrite=True, namespace=wire.NAMESPACE)

    def delete(self, key: bytes) -> None:
        internal_kv._internal_kv_del(key, namespace=wire.NAMESPACE)


def code_key(code: str) -> bytes:
    return b"code/" + code.encode()


def _key(record: Application | Settings) -> bytes:
    return (b"settings/" if isinstance(record, Settings) else b"application/") + record.id.encode()


class Store:
    """Reads and writes records and code. It skips a write that would change nothing."""

    def __init__(self, values: KeyValues, write_event: Recorder) -> None:
        self.values = values
        self.in_doubt: list[PendingEvent] = []
        """Events that an earlier controller stored, and may or may not have written."""
        self._write_event = write_event
        self._event_ids: Recent[str, str | None] = Recent(10_000)
        self._written: dict[bytes, int] = {}
        self._code = set(values.keys(b"code/"))

    def _read(self, prefix: bytes) -> list[dict[str, Any]]:
        found = [msgspec.json.decode(self.values.get(key) or b"") for key in self.values.keys(prefix)]
        for record in found:
            if record["format"] not in (1, FORMAT):
                raise RayServeException(
                    f"Serve's state is stored in format {record['format']}, and this obsray reads formats "
                    f"up to {FORMAT}. Use the obsray that stored it."
                )
        return found

    def load(self, default: Settings) -> tuple[Settings, list[Application]]:
        """Also stores again what it finds in format 1, and fills `in_doubt`."""
        found = [{**record, "format": FORMAT} for record in self._read(b"settings/")]
        settings = msgspec.convert(found[0], Settings) if found else default
        records, old = self._read(b"application/"), self._read(b"deployment/")
        known = {record["id"] for record in records}
        orphans = {each["app_id"]: each for each in old if each["app_id"] not in known}
        applications = [
            msgspec.convert(record, Application, str_keys=True)
            if record.get("format") == FORMAT
            else migration.application(record, old)
            for record in (*records, *map(migration.without_application, orphans.values()))
        ]
        everything: list[Application | Settings] = [settings, *applications]
        earlier = msgspec.json.decode(self.values.get(_IN_DOUBT) or b"[]", type=list[PendingEvent])
        events = (*earlier, *(event for record in everything for event in record.unwritten))
        self.in_doubt = list({event.id: event for event in events}.values())
        if self.in_doubt:
            self.values.put(_IN_DOUBT, msgspec.json.encode(self.in_doubt))
        for record in everything:
            record.unwritten.clear()
            self.commit(record)
        for key in self.values.keys(b"deployment/"):
            self.values.delete(key)
        return settings, [app for app in applications if not app.gone]

    def commit(self, record: Application | Settings) -> None:
        if record.unwritten:
            self._save(record)
            self._write(record.unwritten)
            record.unwritten.clear()
        if isinstance(record, Application) and record.gone:
            self.values.delete(_key(record))
            self._written.pop(_key(record), None)
        else:
            self._save(record)

    def _save(self, record: Application | Settings) -> None:
        key, data = _key(record), msgspec.json.encode(record)
        if self._written.get(key) != hash(data):
            self.values.put(key, data)
            self._written[key] = hash(data)

    def _write(self, events: Iterable[PendingEvent]) -> None:
        for event in events:
            fields = {**event.fields, "caused_by": self._event_ids.get(event.fields.get("caused_by", ""))}
            fields["attributes"] = {**fields["attributes"], "change": event.id}
            self._event_ids.put(event.id, self._write_event(event.name, event.entity_id, **fields))

    def settle_doubts(self, written: Collection[str]) -> None:
        """`written` has the attribute `change` of those that the history holds."""
        missing, self.in_doubt = [event for event in self.in_doubt if event.id not in written], []
        self._write(missing)
        self.values.delete(_IN_DOUBT)

    def add_code(self, code: Mapping[str, bytes]) -> None:
        for name, pickled in code.items():
            if code_key(name) not in self._code:
                self.values.put(code_key(name), pickled)
                self._code.add(code_key(name))

    def keep_code(self, used: Collection[str]) -> None:
        for key in self._code - set(map(code_key, used)):
            self.values.delete(key)
            self._code.remove(key)

    def clear(self) -> None:
        for key in self.values.keys(b""):
            self.values.delete(key)
