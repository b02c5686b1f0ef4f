"""Placement groups that wait for room, in the order in which they get it."""

import itertools
from collections.abc import Hashable, Sequence

import msgspec
from msgspec.structs import replace

from obsray.runtime.scheduling.bundles import fit, free_for
from obsray.runtime.scheduling.fit_queue import FitQueue, Needs, roughly
from obsray.runtime.scheduling.outcomes import DETAILED
from obsray.wire.messages.base import NodeView
from obsray.wire.messages.control import GroupSpec

_NEW_GROUPS = 1 << 60
"""Places start here, except for groups that lost a node: those go first."""


class Entry:
    """One group's place. It keeps the place while it is tried, in case a node refuses."""

    def __init__(self, spec: GroupSpec, placed: Sequence[str | None], place: int) -> None:
        self.spec, self.placed, self.place = spec, list(placed), place
        self.needs: Needs = tuple(units for bundle in spec.bundles for _, units in sorted(bundle.items()))
        shape = (spec.strategy, spec.selectors, [roughly(bundle) for bundle in spec.bundles], self.placed)
        self.key: Hashable = msgspec.msgpack.encode(shape)


class SimilarGroups:
    """Groups that differ only in their amounts."""

    def __init__(self, model: Entry) -> None:
        self.entries: FitQueue[Entry] = FitQueue()
        self.untold: dict[Entry, None] = {}
        """Those whose wait has not been recorded yet."""
        self._model = model

    def front(self) -> list[Entry]:
        return list(itertools.islice(self.entries, DETAILED))

    def first_with_room(self, nodes: Sequence[NodeView]) -> Entry | None:
        model, free = self._model, free_for(None, nodes)

        def fits(needs: Needs) -> bool:
            amounts = iter(needs)
            bundles = [{name: next(amounts) for name in sorted(bundle)} for bundle in model.spec.bundles]
            return isinstance(fit(replace(model.spec, bundles=bundles), model.placed, nodes, free), dict)

        return self.entries.first(fits)


class GroupQueue:
    """Has an entry for each group that lacks bundles. Only the GCS's loop touches it.

    An entry is in a `SimilarGroups`, unless its group is infeasible or being tried.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.kinds: dict[Hashable, SimilarGroups] = {}
        self._places = itertools.count()

    def admit(self, spec: GroupSpec, placed: Sequence[str | None], *, urgent: bool) -> None:
        self.forget(spec.group_id)
        self.entries[spec.group_id] = Entry(spec, placed, next(self._places) + (0 if urgent else _NEW_GROUPS))

    def file(self, entry: Entry, *, feasible: bool) -> None:
        self.take_out(entry)
        if feasible:
            kind = self.kinds.get(entry.key) or self.kinds.setdefault(entry.key, SimilarGroups(entry))
            kind.entries.add(entry.place, entry.needs, entry)
            kind.untold[entry] = None

    def take_out(self, entry: Entry) -> None:
        if (kind := self.kinds.get(entry.key)) is not None:
            kind.entries.remove(entry.place)
            kind.untold.pop(entry, None)
            if not kind.entries:
                del self.kinds[entry.key]

    def forget(self, group_id: str) -> None:
        if (entry := self.entries.pop(group_id, None)) is not None:
            self.take_out(entry)
