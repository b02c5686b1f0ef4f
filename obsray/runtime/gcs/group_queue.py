"""Placement groups that wait for room, in the order in which they get it."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from obsray.base import resources
from obsray.runtime.scheduling.bundles import fit, free_for
from obsray.runtime.scheduling.fit_queue import FitQueue, Needs, roughly
from obsray.runtime.scheduling.outcomes import DETAILED
from obsray.runtime.scheduling.shares import Shares
from obsray.wire.messages.base import Demand, NodeView, Party
from obsray.wire.messages.control import GroupSpec
from obsray.wire.messages.sharing import Want

_NEW_GROUPS = 1 << 60
"""Places start here, except for groups that lost a node: those go first."""


class Entry:
    """One group's place. It keeps the place while it is tried, in case a node refuses."""

    def __init__(self, spec: GroupSpec, placed: Sequence[str | None], place: int) -> None:
        self.spec, self.placed, self.place = spec, list(placed), place
        self.needs: Needs = tuple(units for bundle in spec.bundles for _, units in sorted(bundle.items()))
        shape = (spec.strategy, spec.selectors, [roughly(bundle) for bundle in spec.bundles], self.placed)
        self.party = spec.terms.party
        self.key: Hashable = self.party, msgspec.msgpack.encode(shape)
        self.amounts: dict[str, int] = {}
        """Of all the bundles that have no node."""
        for bundle, node_id in zip(spec.bundles, placed, strict=True):
            resources.add(self.amounts, bundle if node_id is None else {})

    def want(self) -> Want:
        """A node may keep room for the group only if that one node would be enough."""
        spec, missing = self.spec, [index for index, node_id in enumerate(self.placed) if node_id is None]
        selectors = [spec.selectors[index] for index in missing] if spec.selectors else []
        together = spec.strategy.endswith("PACK") or len(spec.bundles) == 1
        one_node = together and all(each == selectors[0] for each in selectors)
        return Want(
            self.party, Demand(self.amounts, selectors=selectors[:1]), int(one_node), "", spec.group_id
        )


class SimilarGroups:
    """One job's groups that differ only in their amounts."""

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

    def __init__(self, shares: Callable[[], Shares]) -> None:
        self._shares = shares
        self.entries: dict[str, Entry] = {}
        self.kinds: dict[Hashable, SimilarGroups] = {}
        self._places = itertools.count()

    def in_turn(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those of the job whose turn it is come first, and each job's keep their places."""
        parties: dict[Party, list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: entry.place):
            parties.setdefault(entry.party, []).append(entry)
        lists = list(parties.values())
        if len(lists) < 2:
            return lists[0] if lists else []
        order = self._shares().in_order([(own[0].party, own[0].amounts) for own in lists])
        return [entry for index in order for entry in lists[index]]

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
