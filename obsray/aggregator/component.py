"""How metrics, export and diagnosis take part in the aggregator's process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from obsray.base.daemon import DaemonConfig
from obsray.base.layout import ClusterFolder
from obsray.telemetry.records import Record, Writer

if TYPE_CHECKING:
    from obsray.history.store.snapshot import Snapshot
    from obsray.history.writing.incoming import Batch


class Component:
    """All but `scrape` run on the ingest thread. An exception is logged, and stops nothing."""

    def ingest(self, batch: "Batch") -> None:
        return

    def state(self) -> bytes | None:
        """JSON to commit in one step with the last batch; `None` if it has not changed."""
        return None

    def committed(self) -> None:
        """New rows can be seen in `Context.snapshot`."""

    def tick(self) -> None:
        """About once a second."""

    def close(self) -> str | None:
        """After the last commit. May block. What it returns is shown to the user."""
        return None

    def scrape(self, accept: str) -> tuple[bytes, str]:
        """The body and the content type of `/metrics`."""
        return b"", "text/plain"


class Context(Protocol):
    """The aggregator, as its components see it. Any thread may call these."""

    config: DaemonConfig
    folder: ClusterFolder
    components: dict[str, Component]

    def saved(self, name: str) -> bytes | None:
        """What the component of that name last gave as its `state`."""

    def snapshot(self) -> "Snapshot": ...

    def counts(self) -> dict[tuple[str, str], int]:
        """How many entities are open, by entity and state."""

    def catch_up(self, timeout: float = 10.0) -> bool:
        """Wait until what every node has written so far is stored."""

    def submit(
        self, writer: Writer, records: Sequence[Record], inferred: bool = False, lost: int = 0
    ) -> None:
        """Store records that come from no journal. Returns once they are committed, or raises `OSError`."""
