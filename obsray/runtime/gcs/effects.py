"""All that the GCS's deciding code can do to the world. The server supplies it; so does the simulation."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from obsray.telemetry.context import TraceParent
from obsray.telemetry.records import EventRecord
from obsray.wire.messages.base import Message

T = TypeVar("T")


class Effects(Protocol):
    """What is saved and recorded in one step is committed together, before anything of that step is sent."""

    def now(self) -> float:
        """Monotonic seconds."""

    def wall_ns(self) -> int: ...

    def load(self, table: str, kind: type[T]) -> Iterator[T]: ...

    def save(self, table: str, key: str, value: object) -> None: ...

    def forget(self, table: str, key: str) -> None: ...

    def record(self, event: EventRecord) -> str:
        """Returns the id that the event will have."""

    def send(self, node_id: str, message: Message) -> None:
        """Dropped if the node has no session."""

    def span(
        self,
        name: str,
        started_ns: int,
        parent: TraceParent | None,
        attributes: Mapping[str, Any],
        error: str | None,
    ) -> None: ...
