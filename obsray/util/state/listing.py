"""Ray's filters, applied to the history."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from obsray.base import addresses, current, layout, settings
from obsray.base.uris import without_login
from obsray.events import HistoryError, open_history
from obsray.explain.evidence import Evidence, Record
from obsray.history.readers import locate
from obsray.history.readers.history import History
from obsray.util.state.common import StateSchema
from obsray.util.state.exception import ServerUnavailable
from obsray.wire.messages.control import ClusterState, GetClusterState

S = TypeVar("S", bound=StateSchema)
Filter = tuple[str, str, Any]

_AT_ONCE = 5000
_TASK_FIELDS = {
    "task_id": "entity_id", "job_id": "job_id", "node_id": "node_id", "worker_id": "worker_id",
    "actor_id": "actor", "parent_task_id": "parent",
}  # fmt: skip
_TASK_STATES = {"RUNNING": ["RUNNING"], "FINISHED": ["FINISHED"], "FAILED": ["FAILED", "CANCELLED"]}


def evidence_at(address: str | None) -> Evidence:
    address = without_login(address or os.environ.get("RAY_API_SERVER_ADDRESS", ""))[0] or None
    try:
        return Evidence(open_history() if address in (None, "auto") else _history_at(address or ""))
    except (HistoryError, ConnectionError) as error:
        raise ServerUnavailable(str(error)) from None


def _history_at(address: str) -> History:
    """The head's address or, on its own machine, its dashboard's URL."""
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    session = current.session
    if (
        session is not None
        and session.remote_address
        and address in (session.remote_address, session.head.address)
    ):
        return open_history()
    wanted = ",".join(
        urlsplit(each if "//" in each else f"//{each}").netloc for each in addresses.split(address)
    )
    head = addresses.head_at(wanted, (node.head for node in layout.running_nodes()))
    token = (head and layout.ClusterFolder(layout.home() / head.cluster_id).token()) or settings.TOKEN.get()
    if not token:
        raise ServerUnavailable(f"no cluster at {address} was started here. Set OBSRAY_TOKEN to its token.")
    if head is None:
        try:
            with GcsClient(wanted, token) as gcs:
                head = gcs.call(GetClusterState(), ClusterState).head
        except GcsRefused as refusal:
            raise ServerUnavailable(str(refusal)) from None
    return History.open(locate.reach(layout.ClusterFolder(layout.home() / head.cluster_id), head, token))


def checked(filters: Sequence[Filter] | None, schema: type[StateSchema], limit: int | None) -> list[Filter]:
    if limit is not None and limit <= 0:
        raise ValueError(f"limit must be positive, or None for all; it is {limit}")
    for each in filters or ():
        if not isinstance(each, tuple | list) or len(each) != 3:
            raise ValueError(
                f"a filter is (key, predicate, value), as in ('state', '=', 'RUNNING'); not {each!r}"
            )
        if each[1] not in ("=", "!="):
            raise ValueError(f"a filter's predicate is '=' or '!=', not {each[1]!r}")
        if str(each[0]).lower() not in schema.columns():
            raise ValueError(
                f"cannot filter on {each[0]!r}; the keys are {', '.join(sorted(schema.columns()))}"
            )
    return [(key.lower(), predicate, value) for key, predicate, value in filters or ()]


def passing(states: Iterable[S], filters: Sequence[Filter], limit: int | None) -> list[S]:
    """Values are compared as text, in either case."""

    def passes(state: S) -> bool:
        return all(
            (str(getattr(state, key)).lower() == str(value).lower()) == (predicate == "=")
            for key, predicate, value in filters
        )

    return list(itertools.islice(filter(passes, states), limit))


@dataclass
class Listing(Generic[S]):
    """Lists one kind of entity from the history, as records with Ray's fields."""

    entity: str
    schema: type[S]
    translate: Callable[[Sequence[Record], Evidence], list[S]]

    def listed(
        self, address: str | None = None, filters: Sequence[Filter] | None = None, limit: int | None = None,
        timeout: float = 30, detail: bool = False, raise_on_missing_output: bool = True,
    ) -> list[S]:  # fmt: skip
        """All that pass every filter, oldest first. A filter is `(key, "=" or "!=", value)`."""
        wanted = checked(filters, self.schema, limit)
        evidence = evidence_at(address)
        where = _narrowing(wanted, evidence) if self.entity == "task" else {}
        return passing(
            self.translated(evidence.history.records(self.entity, where=where), evidence), wanted, limit
        )

    def get_state(self, id: str, address: str | None = None, timeout: float = 30) -> S | None:
        """The one with this whole id, or `None`."""
        return next(iter(self.with_id(id, address)), None)

    def translated(self, records: Iterable[Record], evidence: Evidence) -> Iterator[S]:
        remaining = iter(records)
        while some := list(itertools.islice(remaining, _AT_ONCE)):
            yield from self.translate(some, evidence)

    def with_id(self, entity_id: str, address: str | None) -> list[S]:
        evidence = evidence_at(address)
        found = [
            record for record in evidence.history.lookup(entity_id.lower()) if record.entity == self.entity
        ]
        return self.translate(sorted(found, key=lambda record: record.attempt or 0), evidence)


def _narrowing(filters: Sequence[Filter], evidence: Evidence) -> dict[str, str | Sequence[str]]:
    """What the store can rule out before millions of tasks are merged. It may let too much through."""
    where: dict[str, str | Sequence[str]] = {}
    for key, predicate, value in filters:
        if predicate != "=" or not isinstance(value, str) or not value:
            continue
        if key in _TASK_FIELDS:
            where[_TASK_FIELDS[key]] = value.lower()
        elif key == "state":
            where["state"] = _TASK_STATES.get(value.upper(), ["PENDING"])
        elif key in ("name", "func_or_class_name"):
            labels = evidence.history.count("task", by=("label",))
            where["label"] = [label for (label,) in labels if label and label.lower() == value.lower()] or [
                value
            ]
    return where
