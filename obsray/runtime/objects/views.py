"""Recording the objects that have been freed and still take up room, for `obsray memory`.

An array that `get` returns is a view of the store, and may outlive every reference. Most go a moment later, so
only what is true at two looks in a row is written.
"""

from obsray.base import ids
from obsray.runtime.objects.store import Copy, ObjectStore
from obsray.telemetry import recorder
from obsray.wire.connection import Connection
from obsray.wire.endpoint import name_of


class Views:
    """Who had a view of each freed object at the last look. Only the raylet's loop touches it."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._seen: dict[Copy, list[str]] = {}
        self._recorded: dict[Copy, list[str]] = {}

    def look(self) -> None:
        before, self._seen = self._seen, {
            copy: sorted(name_of(each.peer) for each in clients if isinstance(each, Connection) and each.peer)
            for copy, clients in self._store.freed_but_open().items()
        }  # fmt: skip
        for copy in [copy for copy in self._recorded if copy not in self._seen]:
            del self._recorded[copy]
            recorder.record("object.unmapped", ids.object_of(copy.object_id), job_id=copy.job_id)
        for copy, viewers in self._seen.items():
            if copy in before and self._recorded.get(copy) != viewers:
                self._recorded[copy] = viewers
                attributes = {"size": copy.size, "viewers": viewers}
                recorder.record(
                    "object.mapped", ids.object_of(copy.object_id), job_id=copy.job_id, attributes=attributes
                )
