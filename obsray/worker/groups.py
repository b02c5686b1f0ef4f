"""What this process knows of the placement groups that it uses."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from obsray.transport.messages.base import Message
from obsray.transport.messages.control import GroupStatus, WatchGroup

if TYPE_CHECKING:
    from obsray.worker.session import Session

_REMOVED_KEPT = 10_000


class Groups:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._watched: set[str] = set()
        self._removed: dict[str, None] = {}

    def is_removed(self, group_id: str | None) -> bool:
        """As far as is known. Asking starts a watch, and queues are told when it turns out so."""
        if group_id in self._removed or group_id is None:
            return True
        if group_id not in self._watched:
            self._watched.add(group_id)
            self.when(group_id, ("REMOVED",), lambda _: self.removed(group_id))
        return False

    def removed(self, group_id: str) -> None:
        self._watched.discard(group_id)
        self._removed[group_id] = None
        if len(self._removed) > _REMOVED_KEPT:
            del self._removed[next(iter(self._removed))]
        self._session.leases.group_removed()

    def when(
        self, group_id: str, states: tuple[str, ...], then: Callable[[GroupStatus], object], after: int = 0
    ) -> None:
        def answered(status: Message | None) -> None:
            if isinstance(status, GroupStatus) and status.state in states:
                then(status)
            elif isinstance(status, GroupStatus):
                self.when(group_id, states, then, status.version)

        self._session.ask_gcs(WatchGroup(group_id, after), answered)
