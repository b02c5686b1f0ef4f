"""Which commits to SQLite must reach the disk before anyone hears of them. No I/O.

A loss of power undoes only the commits after the last one that was synced. That does no harm if all that they
describe, and all who knew of them, ended with the power too.
"""

from obsray.runtime.gcs.actor_records import Life
from obsray.runtime.gcs.groups import Group
from obsray.wire.messages.control import ActorSpec


class Durability:
    """Sees each record that is saved. Only the GCS's loop touches it."""

    def __init__(self) -> None:
        self._passing: set[str] = set()
        """Living actors that end with their job."""
        self._ended: list[str] = []
        self._lasting = False

    def saved(self, value: object) -> None:
        match value:
            case ActorSpec() if not value.detached and value.job.detached_actor is None:
                self._passing.add(value.actor_id)
            case Life() if value.actor_id in self._passing:
                pass
            case Group() if not (value.spec.detached or value.spec.detached_actor):
                pass
            case _:
                self._lasting = True
        if isinstance(value, Life) and value.state == "DEAD":
            self._ended.append(value.actor_id)

    def must_sync(self, live_nodes: int) -> bool:
        """For the commit of what was saved since the last call."""
        lasting, self._lasting = self._lasting, False
        self._passing.difference_update(self._ended)
        self._ended.clear()
        return lasting or live_nodes > 1
