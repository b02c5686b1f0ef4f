"""The live nodes, filed by all that a placement asks about them, so that it need not look at each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from obsray.base.resources import less
from obsray.runtime.scheduling import labels
from obsray.runtime.scheduling.bitsets import AmountColumns, Column, Tags, nth_slot, slots
from obsray.wire.messages.base import NodeView

_SPREAD_THRESHOLD = 0.5
_ID_BYTES = 8


def load(node: NodeView) -> int:
    """The share of its CPUs or of its memory that is in use, times 2**53. Under a half counts as none."""
    used = 0.0
    for name in ("CPU", "memory"):
        if total := node.total.get(name):
            used = max(used, 1 - node.available.get(name, 0) / total)
    return int(used * 2**53) if used >= _SPREAD_THRESHOLD else 0


def _id_number(node_id: str) -> int:
    """Sorts as the start of the id does."""
    return int.from_bytes(node_id.encode()[:_ID_BYTES].ljust(_ID_BYTES, b"\0"))


class _Entry(NamedTuple):
    """What one node is filed under."""

    tags: frozenset[tuple[Any, ...]] = frozenset()
    total: Mapping[str, int] = {}
    free: Mapping[str, int] = {}
    free_of_tasks: Mapping[str, int] = {}
    kept: Mapping[str, int] = {}
    load: int = 0
    tasks: int = 0
    id_number: int = 0


def _entry(node: NodeView) -> _Entry:
    tags: list[tuple[Any, ...]] = [("live",), (node.state,)]
    for key, value in node.labels.items():
        tags += ("label", key), ("label", key, value)
    for bundle in node.bundles:
        tags += ("bundle", bundle.group, -1), ("bundle", bundle.group, bundle.index)
    if node.claimed:
        tags.append(("keeping",))
    if node.out_of_ports:
        tags.append(("out of ports",))
    return _Entry(
        frozenset(tags),
        node.total,
        less(node.available, node.claimed),
        less(node.total, node.lasting),
        node.available if node.claimed else {},
        load(node),
        sum(holder.entity == "worker" for holder in node.holders),
        _id_number(node.node_id),
    )


class NodeIndex:
    """Answers questions about the live nodes with masks. Slots are in the order in which the nodes joined."""

    def __init__(self) -> None:
        self.views: list[NodeView] = []
        """By slot. A node that has gone keeps its slot, and is in no mask."""
        self.total = AmountColumns()
        self.free = AmountColumns()
        self.free_of_tasks = AmountColumns()
        """What would be free if the tasks ended, and the actors and placement groups stayed."""
        self._kept = AmountColumns()
        self._tags: Tags[tuple[Any, ...]] = Tags()
        self._loads, self._tasks, self._ids = Column(), Column(), Column()
        self._slots: dict[str, int] = {}
        self._entries: dict[int, _Entry] = {}

    def put(self, view: NodeView) -> None:
        slot = self._slots.setdefault(view.node_id, len(self.views))
        self.views[slot : slot + 1] = [view]
        self._file(slot, _entry(view))

    def remove(self, node_id: str) -> None:
        if (slot := self._slots.pop(node_id, None)) is not None:
            self._file(slot, _Entry())
            del self._entries[slot]

    @property
    def live(self) -> int:
        return self._tags["live",]

    @property
    def alive(self) -> int:
        return self._tags["ALIVE",]

    def with_ports(self, mask: int) -> int:
        return mask & ~self._tags["out of ports",]

    def bit(self, node_id: str | None) -> int:
        slot = self._slots.get(node_id or "")
        return 0 if slot is None else 1 << slot

    def mask_of(self, nodes: Sequence[NodeView]) -> int:
        return nodes.mask if isinstance(nodes, Nodes) else sum(self.bit(node.node_id) for node in nodes)

    def labelled(self, mask: int, key: str, condition: str) -> int:
        wanted, values = labels.parse(condition)
        having = self._tags["label", key] if labels.ANY in values else 0
        for value in values:
            having |= self._tags["label", key, value]
        return mask & (having if wanted else ~having)

    def with_bundle(self, group: str, index: int) -> int:
        return self._tags["bundle", group, index]

    def keeping(self, mask: int, wanted: Mapping[str, int]) -> int:
        """Those that keep resources for waiting work, and have `wanted` if that is counted as free."""
        return self._kept.covering(mask & self._tags["keeping",], wanted)

    def any_less_loaded(self, mask: int, than: NodeView) -> bool:
        greater, equal = self._loads.compare(mask, load(than))
        return greater | equal != mask

    def in_joining_order(self, mask: int, rank: int) -> NodeView:
        return self.views[nth_slot(mask, rank)]

    def in_order_of_load(self, mask: int, rank: int) -> NodeView:
        """Equal loads are in the order of their ids."""
        return self._in_order_of_id(*self._loads.select(mask, rank))

    def next_by_id(self, mask: int, after: str) -> NodeView:
        """After the last comes the first."""
        later, alike = self._ids.compare(mask & ~self.bit(after), _id_number(after))
        later |= sum(1 << slot for slot in slots(alike) if self.views[slot].node_id > after)
        return self._in_order_of_id(later or mask, 0)

    def with_most_tasks(self, mask: int) -> NodeView:
        most, _ = self._tasks.select(mask, mask.bit_count() - 1)
        return self.views[next(slots(most))]

    def _in_order_of_id(self, mask: int, rank: int) -> NodeView:
        alike, rank = self._ids.select(mask, rank)
        return sorted((self.views[slot] for slot in slots(alike)), key=lambda node: node.node_id)[rank]

    def _file(self, slot: int, new: _Entry) -> None:
        old, self._entries[slot], bit = self._entries.get(slot) or _Entry(), new, 1 << slot
        for tag in old.tags ^ new.tags:
            self._tags.flip(tag, bit)
        self.total.change(bit, old.total, new.total)
        self.free.change(bit, old.free, new.free)
        self.free_of_tasks.change(bit, old.free_of_tasks, new.free_of_tasks)
        self._kept.change(bit, old.kept, new.kept)
        for column, before, after in (
            (self._loads, old.load, new.load),
            (self._tasks, old.tasks, new.tasks),
            (self._ids, old.id_number, new.id_number),
        ):
            if before != after:
                column.change(bit, before, after)


class Nodes(Sequence[NodeView]):
    """The nodes of a mask, which are looked up only as far as somebody reads."""

    def __init__(self, views: list[NodeView], mask: int) -> None:
        self._views, self.mask = views, mask

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __iter__(self) -> Iterator[NodeView]:
        return map(self._views.__getitem__, slots(self.mask))

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return list(self)[position]
        return next(itertools.islice(self, range(len(self))[position], None))


class Objections(Mapping[str, str]):
    """What stands against each node, kept as one mask for each objection."""

    def __init__(self, views: list[NodeView]) -> None:
        self._views = views
        self._masks: dict[str, int] = {}

    def narrow(self, mask: int, left: int, why: str) -> int:
        """Note `why` against those of `mask` that are not `left`, and return `left`."""
        if mask != left:
            self._masks[why] = self._masks.get(why, 0) | mask ^ left
        return left

    def counts(self) -> dict[str, int]:
        """In the order of each objection's first node."""
        ordered = sorted(self._masks.items(), key=lambda item: item[1] & -item[1])
        return {why: mask.bit_count() for why, mask in ordered}

    def first(self, count: int) -> dict[str, str]:
        everyone = sum(self._masks.values())
        front = everyone & (2 << nth_slot(everyone, count - 1)) - 1
        found = sorted((slot, why) for why, mask in self._masks.items() for slot in slots(mask & front))
        return {self._views[slot].node_id: why for slot, why in found}

    def __len__(self) -> int:
        return sum(self._masks.values()).bit_count()

    def __iter__(self) -> Iterator[str]:
        return iter(self.first(len(self)))

    def __getitem__(self, node_id: str) -> str:
        return self.first(len(self))[node_id]
