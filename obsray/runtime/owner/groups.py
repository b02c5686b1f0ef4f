"""What this process knows of the placement groups that it uses."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from obsray.base.tables import Recent
from obsray.runtime.owner.peers import Peers
from obsray.wire.messages.base import Message
from obsray.wire.messages.control import GroupStatus, WatchGroup

if TYPE_CHECKING:
    from obsray.runtime.owner.task_queue import TaskQueue

_REMOVED_KEPT = 10_000


class Groups:
    """Which groups are removed, and which queues are to be told when another is."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._watchers: dict[str, weakref.WeakKeyDictionary[TaskQueue, None]] = {}
        self._removed: Recent[str, None] = Recent(_REMOVED_KEPT)

    def is_removed(self, group_id: str | None, queue: "TaskQueue") -> bool:
        """As far as is known. If it turns out so later, the queue is told to look again."""
        if group_id in self._removed or group_id is None:
            return True
        if group_id not in self._watchers:
            self._watchers[group_id] = weakref.WeakKeyDictionary()
            self.when(group_id, ("REMOVED",), lambda _: self.removed(group_id))
        self._watchers[group_id][queue] = None
        return False

    def removed(self, group_id: str) -> None:
        self._removed.put(group_id, None)
        for queue in list(self._watchers.pop(group_id, ())):
            queue.request_more()

    def when(
        self, group_id: str, states: tuple[str, ...], then: Callable[[GroupStatus], object], after: int = 0
    ) -> None:
        def answered(status: Message | None) -> None:
            if isinstance(status, GroupStatus) and status.state in states:
                then(status)
            elif isinstance(status, GroupStatus):
                self.when(group_id, states, then, status.version)

        self._peers.ask_gcs(WatchGroup(group_id, after), answered)
