"""What an exporter implements, and what it is handed. Published as `obsray.events.exporter`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, Protocol

Signal = Literal["events", "logs", "spans", "metrics", "profiles"]


class Batch(Protocol):
    """Records of one signal, in the order they were stored. Never empty."""

    @property
    def signal(self) -> Signal: ...

    def __len__(self) -> int: ...

    def records(self) -> list[dict[str, Any]]:
        """The records as JSON values. An event is as `obsray events --format json` prints it."""

    def otlp(self) -> bytes:
        """The records as a serialized OTLP export request. Events are log records."""


class Exporter(ABC):
    """One sink. Cursors, retries, counts and reports are the caller's business.

    An entry point of the group `obsray.exporters`, named for a URL scheme (the part before any `+`),
    is called with the URL and the environment and returns one of these. It is also called to check
    the settings before a cluster starts, so it should raise `ValueError` for a wrong one, and leave
    files and connections to the first `export`.
    """

    signals: tuple[Signal, ...] = ("events",)
    filters: Mapping[str, Any] = MappingProxyType({})
    """Arguments of `obsray.events.query`. The exporter gets only the events that match; others count as folded."""

    @abstractmethod
    def export(self, batch: Batch) -> None:
        """Return once the sink has the batch. Each signal has a thread of its own that calls this.

        Any exception but `Refused` and `TooLarge` means that the batch is offered again later.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of files and connections. An `export` that hangs may still be running."""


class Unavailable(Exception):
    """The sink cannot take the batch now. It is offered again, after `retry_after` seconds if given."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refused(Exception):
    """The sink will never take the batch, or `count` of its records. With a count of 0, a warning."""

    def __init__(self, message: str, count: int | None = None) -> None:
        super().__init__(message)
        self.count = count


class TooLarge(Exception):
    """The sink kept nothing. The batch is offered again in halves, and later ones are made smaller.

    A single record counts as refused.
    """
