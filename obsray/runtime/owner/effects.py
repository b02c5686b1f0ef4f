"""All that the owner's decisions can do to the world. A session provides it, and so does the simulation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from obsray.telemetry.records import EventRecord
from obsray.wire.messages.base import Message
from obsray.wire.requests import OnAnswer

if TYPE_CHECKING:
    from obsray.runtime.owner.refs import Ref


class Channel(Protocol):
    """A connection to another process. No method waits for that process."""

    peer: str
    closed: bool
    error: str | None
    refused: bool
    """It never opened, because one end had no file descriptor left."""
    on_message: Callable[[Any], object]
    on_close: Callable[[], object]

    def send(self, message: Message) -> None: ...

    def post(self, message: Message) -> None:
        """Send it shortly, together with whatever follows."""

    def flush(self) -> None: ...

    def ask(self, message: Message, on_answer: OnAnswer = ...) -> None:
        """`on_answer` gets `None` if the connection ends first."""

    def read_pending(self) -> None:
        """Pass the messages that have already arrived to `on_message`."""

    def close(self, error: str | None = None) -> None: ...


class Effects(Protocol):
    def wall_ns(self) -> int: ...

    def random_id(self) -> str: ...

    def soon(self, action: Callable[..., object], *args: Any) -> None:
        """Run `action` after the current message. Any thread may call this, at any moment."""

    def deferred(self, action: Callable[[Any], object], argument: Any) -> Callable[[], object]:
        """A function that queues `action(argument)` as a command, for a finalizer to call once."""

    def later(self, delay: float, action: Callable[[], object]) -> object: ...

    def connect(self, address: str, channel: int) -> Channel: ...

    def record(self, event: EventRecord) -> None: ...

    def record_cause(self, event: EventRecord) -> str | None:
        """Write an event and return its id, for a later event's `caused_by`."""

    def new_ref(self, object_id: str, owner: str) -> "Ref": ...
