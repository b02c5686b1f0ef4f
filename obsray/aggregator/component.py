"""How metrics, export and diagnosis take part in the aggregator's process."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from obsray.base.daemon import DaemonConfig
from obsray.base.layout import ClusterFolder
from obsray.telemetry.records import MetricRecord, Record, Writer

if TYPE_CHECKING:
    import pyarrow as pa

    from obsray.history.store.snapshot import Snapshot


@dataclass
class Batch:
    """Records that are about to be committed, each for the first and only time."""

    events: "pa.Table"
    logs: "pa.Table"
    spans: "pa.Table"
    metrics: list[tuple[Writer, MetricRecord]] = field(default_factory=list)
    ended: list[Writer] = field(default_factory=list)
    """Writers that were sealed, or whose node died. One may be named again in a later batch."""
    names: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Stats:
    stored: int = 0
    lost: int = 0
    logs_cut: int = 0
    unsealed: int = 0
    lag: float = 0.0
    """Seconds from the oldest event of the last batch to its commit."""
    bytes: int = 0
    writers: frozenset[str] = frozenset()
    """Those that may still write."""


class Component:
    """All but `scrape` run on the ingest thread. An exception is logged, and stops nothing."""

    def ingest(self, batch: Batch) -> None:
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

    def stats(self) -> Stats: ...

    def catch_up(self, timeout: float = 10.0) -> bool:
        """Wait until what every node has written so far is stored."""

    def submit(
        self, writer: Writer, records: Sequence[Record], inferred: bool = False, lost: int = 0
    ) -> None:
        """Store records that come from no journal. Returns once they are committed, or raises `OSError`."""
