"""Recording who holds this owner's stored objects, for `obsray memory`.

Most references are borrowed for the moment that a task runs. So changes are looked at a second later, and only
what is still true then is written.
"""

from collections.abc import Callable, Iterable

from obsray.runtime.owner.effects import Channel, Effects
from obsray.runtime.owner.refs import Ref
from obsray.telemetry.records import EventRecord
from obsray.wire.endpoint import name_of

_SETTLE_SECONDS = 1.0


class Borrowers:
    """The loans that have been recorded, and those that may have changed. It belongs to the owner's thread."""

    def __init__(self, effects: Effects, lent: Callable[[Channel, str], Ref | None]) -> None:
        self._effects, self._lent = effects, lent
        self._recorded: set[tuple[Channel, str]] = set()
        self._changed: dict[tuple[Channel, str], None] = {}
        self._due = False

    def changed(self, borrower: Channel, object_ids: Iterable[str]) -> None:
        for object_id in object_ids:
            self._changed[borrower, object_id] = None
        if self._changed and not self._due:
            self._due = True
            self._effects.later(_SETTLE_SECONDS, self._record)

    def _record(self) -> None:
        changed, self._changed, self._due = self._changed, {}, False
        for loan in changed:
            ref = self._lent(*loan)
            if ref is None and loan in self._recorded:
                self._recorded.remove(loan)
                self._write("object.returned", *loan)
            elif ref is not None and ref._value is None:
                self.changed(loan[0], loan[1:])  # Whether it will be stored is not known yet.
            elif (
                ref is not None and ref._value and ref._value.node is not None and loan not in self._recorded
            ):
                self._recorded.add(loan)
                self._write("object.borrowed", *loan)

    def _write(self, name: str, borrower: Channel, object_id: str) -> None:
        attributes = {"borrower": name_of(borrower.peer)}
        self._effects.record(EventRecord(self._effects.wall_ns(), name, object_id, attributes=attributes))
