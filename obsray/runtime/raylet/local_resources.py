"""What one node has given out: from its own resources, and from the bundles carved out of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from obsray.base import resources
from obsray.base.resources import UNIT
from obsray.wire.messages.base import Bundle, Demand, Party, Terms


class Claim(NamedTuple):
    """Waiting work, for which resources are kept as they come free."""

    entity_id: str
    """An actor's or a placement group's; empty for tasks."""
    label: str
    amounts: dict[str, int]
    party: Party


class Pool:
    """The resources of the node, or of one bundle."""

    def __init__(self, total: Mapping[str, int], gpus: Mapping[str, int]) -> None:
        self.total = dict(total)
        self.available = dict(total)
        self.gpus = dict(gpus)
        """Free units of each device."""
        self.allocations = 0
        self.claim: Claim | None = None

    @property
    def claimed(self) -> dict[str, int]:
        return self.claim.amounts if self.claim else {}

    def copy(self) -> "Pool":
        """A pool of what is free in this one."""
        return Pool(self.available, self.gpus)

    def fits(self, wanted: Mapping[str, int]) -> bool:
        enough = resources.lacking(self.available, wanted) is None
        return enough and self._pick_gpus(wanted.get("GPU", 0)) is not None

    def allocate(self, wanted: Mapping[str, int], *, claimant: bool = False) -> "Allocation | None":
        free = resources.less(self.available, {} if claimant else self.claimed)
        if resources.lacking(free, wanted) is not None:
            return None
        gpus = self._pick_gpus(wanted.get("GPU", 0))
        if gpus is None:
            return None
        resources.add(self.available, wanted, -1)
        resources.add(self.gpus, gpus, -1)
        self.allocations += 1
        return Allocation(self, dict(wanted), gpus)

    def take_back(self, allocation: "Allocation") -> None:
        resources.add(self.available, allocation.amounts)
        resources.add(self.gpus, allocation.gpus)
        self.allocations -= 1

    def _pick_gpus(self, units: int) -> dict[str, int] | None:
        """Whole devices, and for a fraction the fullest device that has room for it."""
        whole, fraction = divmod(units, UNIT)
        picked = dict.fromkeys([name for name, free in self.gpus.items() if free == UNIT][:whole], UNIT)
        if fraction:
            fitting = [name for name, free in self.gpus.items() if free >= fraction and name not in picked]
            if fitting:
                picked[min(fitting, key=self.gpus.__getitem__)] = fraction
        return picked if sum(picked.values()) == units else None


class Allocation:
    """The resources that one lease or bundle has taken from a pool."""

    def __init__(self, pool: Pool, amounts: dict[str, int], gpus: dict[str, int]) -> None:
        self.pool = pool
        self.amounts = amounts
        self.gpus = gpus
        self.lent = False

    def lend_cpu(self, lent: bool) -> None:
        """A task takes its CPU back the moment that it wakes, so the free amount may go below zero."""
        if lent != self.lent and "CPU" in self.amounts:
            self.pool.available["CPU"] += self.amounts["CPU"] if lent else -self.amounts["CPU"]
            self.lent = lent

    def give_up_cpu(self) -> None:
        self.lend_cpu(False)
        resources.add(self.pool.available, {"CPU": self.amounts.pop("CPU")})

    def release(self) -> None:
        self.lend_cpu(False)
        self.pool.take_back(self)


class Reservation:
    """One bundle of a placement group on this node, with the pool that is made of it."""

    def __init__(
        self, group_id: str, index: int, placement: int, share: Allocation, terms: Terms, now: float
    ) -> None:
        self.since = now
        self.terms = terms
        self.group_id = group_id
        self.index = index
        self.placement = placement
        self.share = share
        self.pool = Pool(share.amounts, share.gpus)
        self.committed = False
        self.released = False


class LocalResources:
    """The node's own pool of resources, and those of its bundles. Only the raylet's loop touches it."""

    def __init__(self, total: Mapping[str, int], gpu_ids: Sequence[str]) -> None:
        self.node = Pool(total, dict.fromkeys(gpu_ids, UNIT))
        self.reservations: list[Reservation] = []
        self._by_group: dict[str, list[Reservation]] = {}

    def pools_of(self, group_id: str | None) -> list[tuple[int, Pool]]:
        """Each of the group's bundles that is here, by its index; or, for no group, the node."""
        if group_id is None:
            return [(-1, self.node)]
        return [(each.index, each.pool) for each in self._of(group_id, None) if each.committed]

    def allocate(self, demand: Demand) -> Allocation | None:
        if demand.strategy != "GROUP":
            return self.node.allocate(demand.resources)
        for index, pool in self.pools_of(demand.target):
            if demand.bundle in (-1, index) and (allocation := pool.allocate(demand.resources)) is not None:
                return allocation
        return None

    def release(self, allocation: Allocation) -> None:
        allocation.release()
        if allocation.pool is not self.node:
            self._return_emptied()

    def prepare(
        self,
        group_id: str,
        placement: int,
        bundles: Mapping[int, Mapping[str, int]],
        terms: Terms,
        now: float,
    ) -> bool:
        """All of the bundles or none."""
        if self._of(group_id, placement):
            return True
        claimant = self.node.claim is not None and self.node.claim.entity_id == group_id
        for index, wanted in bundles.items():
            if (share := self.node.allocate(wanted, claimant=claimant)) is None:
                self.unreserve(group_id, placement)
                return False
            self.reservations.append(
                reservation := Reservation(group_id, index, placement, share, terms, now)
            )
            self._by_group.setdefault(group_id, []).append(reservation)
        return True

    def commit(self, group_id: str, placement: int) -> None:
        for reservation in self._of(group_id, placement):
            reservation.committed = True

    def unreserve(self, group_id: str, placement: int | None) -> list[Reservation]:
        """The node gets each bundle back once the work inside it has gone."""
        released = self._of(group_id, placement)
        for reservation in released:
            reservation.released = True
        if left := [each for each in self._by_group.pop(group_id, ()) if not each.released]:
            self._by_group[group_id] = left
        self._return_emptied()
        return released

    def bundles(self) -> list[Bundle]:
        return [
            Bundle(each.group_id, each.index, each.pool.total, dict(each.pool.available), each.pool.claimed)
            for each in self._usable()
        ]

    def _usable(self) -> list[Reservation]:
        return [each for each in self.reservations if each.committed and not each.released]

    def _of(self, group_id: str, placement: int | None) -> list[Reservation]:
        return [each for each in self._by_group.get(group_id, ()) if placement in (None, each.placement)]

    def _return_emptied(self) -> None:
        for each in [each for each in self.reservations if each.released and not each.pool.allocations]:
            self.reservations.remove(each)
            each.share.release()
