"""From demand and node types to launches. No I/O, no clock, no state between calls."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from obsray.autoscaler.packing import Bin, Pool, Shape
from obsray.base.resources import Amounts

ALWAYS_AT_ONCE = 5
"""This many nodes may be launching together, whatever `upscaling_speed` says."""

_LOOK_AHEAD = 16


class Kind(msgspec.Struct, frozen=True):
    """A node type, as far as planning goes."""

    name: str
    resources: Amounts
    labels: dict[str, str] = {}
    min_workers: int = 0
    max_workers: int = 0
    priority: int = 0


class Node(msgspec.Struct, frozen=True):
    """A node that runs, or one that is launching."""

    id: str
    kind: str | None
    """`None` for the head, and for nodes that someone else started: they count against no limit."""
    total: Amounts
    free: Amounts
    labels: dict[str, str] = {}
    launching: bool = False
    leaving: bool = False
    """It takes no new work, but counts against the limits until its machine has gone."""


class Demand(msgspec.Struct, frozen=True):
    """Equal requests for resources, and who makes them."""

    shape: Shape
    count: int = 1
    source: str = "work"
    """work (tasks and actors), placement_group, request_resources or min_workers."""
    label: str | None = None
    entity_id: str | None = None


class Group(msgspec.Struct, frozen=True):
    """The bundles of a placement group that still lack a node."""

    bundles: list[Shape]
    strategy: str
    entity_id: str
    label: str | None = None
    occupied: frozenset[str] = frozenset()
    """The nodes of its other bundles."""


class Launch(msgspec.Struct):
    """How many machines of one node type to start, and for which demands."""

    kind: str
    count: int = 0
    demands: list[Demand] = []


class Blocked(msgspec.Struct, frozen=True):
    """A demand for which no machine can be started, and why."""

    demand: Demand
    reason: str
    """MAX_WORKERS, NO_NODE_TYPE, GPU_NODES_ONLY, BACKING_OFF or UPSCALING_SPEED."""
    kinds: list[str] = []
    """The node types that could hold it."""


class Plan(msgspec.Struct):
    """What to launch, what stays blocked, and where each demand would go."""

    launches: dict[str, Launch] = {}
    blocked: list[Blocked] = []
    new_nodes: dict[str, str] = {}
    """The type of each node to launch, by the name that it has in `placements`."""
    placements: list[tuple[str, Demand]] = []
    """Where each demand is expected to go. The cluster's own scheduler has the last word."""

    @property
    def needed(self) -> set[str]:
        """Nodes that waiting work or `request_resources` counts on, which must stay even if idle."""
        return {name for name, _ in self.placements} - self.new_nodes.keys()


class ResourceDemandScheduler:
    """Makes a `Plan` within the limits of one cluster file."""

    def __init__(self, kinds: Iterable[Kind], max_workers: int, upscaling_speed: float = 1.0) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self.max_workers = max_workers
        self.upscaling_speed = upscaling_speed

    def plan(
        self,
        nodes: Sequence[Node],
        demands: Sequence[Demand] = (),
        groups: Sequence[Group] = (),
        requested: Sequence[Demand] = (),
        backing_off: Collection[str] = (),
    ) -> Plan:
        """Minimums, requests and groups come first and are not slowed by `upscaling_speed`."""
        planner = _Planner(self, nodes, backing_off)
        planner.reach_minimums()
        if requested:
            # A request is a floor on the cluster's size, so it is measured against totals, not what is free.
            planner.place_all(planner.pool(use_totals=True), requested)
        free = planner.pool(use_totals=False)
        for group in groups:
            planner.place_group(free, group)
        running = sum(1 for node in nodes if node.kind and not node.launching and not node.leaving)
        at_once = max(ALWAYS_AT_ONCE, math.floor(self.upscaling_speed * max(running, 1)))
        planner.may_launch = at_once - sum(node.launching for node in nodes)
        planner.place_all(free, demands)
        return planner.finish()


class _Planner:
    """The state of one plan while it is being made."""

    def __init__(
        self, limits: ResourceDemandScheduler, nodes: Sequence[Node], backing_off: Collection[str]
    ) -> None:
        self._limits = limits
        # Busy nodes are filled first, so that idle ones can leave.
        self._nodes = sorted((n for n in nodes if not n.leaving), key=lambda node: node.free == node.total)
        self._counts = Counter(node.kind for node in nodes if node.kind)
        self._backing_off = backing_off
        unmanaged = (node for node in self._nodes if node.kind is None and "GPU" not in node.total)
        self._unmanaged_without_gpu = list({repr((n.total, n.labels)): n for n in unmanaged}.values())
        self._plan = Plan()
        self._causes: dict[str, list[Demand]] = {}
        self.opened: dict[str, Kind] = {}
        self.may_launch: float = math.inf

    def pool(self, *, use_totals: bool) -> Pool:
        pool = Pool()
        for node in self._nodes:
            pool.add(Bin(node.id, node.total if use_totals else node.free, node.labels))
        for name, kind in self.opened.items():
            pool.add(Bin(name, kind.resources, kind.labels))
        return pool

    def reach_minimums(self) -> None:
        staying = Counter(node.kind for node in self._nodes)
        for kind in self._limits.kinds.values():
            demand = Demand(Shape(kind.resources), 1, "min_workers", kind.name)
            for missing in range(kind.min_workers - staying[kind.name], 0, -1):
                if reason := self._obstacle(kind):
                    self._plan.blocked.append(Blocked(_times(demand, missing), reason, [kind.name]))
                    break
                self._causes[self._open(kind).name].append(demand)

    def place_all(self, pool: Pool, demands: Sequence[Demand]) -> None:
        ordered = sorted(demands, key=lambda demand: _size(demand.shape), reverse=True)
        for position, demand in enumerate(ordered):
            left = demand.count
            while left > 0:
                place = pool.find(demand.shape)
                if place is None:
                    rest = _times(demand, left)
                    chosen = self._choose(rest, ordered[position + 1 : position + _LOOK_AHEAD])
                    if isinstance(chosen, Blocked):
                        self._plan.blocked.append(chosen)
                        break
                    place = pool.add(self._open(chosen))
                count = min(left, demand.shape.times_in(place.room))
                pool.take(place, demand.shape, count)
                self._note(place, _times(demand, count))
                left -= count

    def place_group(self, pool: Pool, group: Group) -> None:
        """All its bundles or none: nodes for part of a group would only stand idle."""
        shapes = sorted(_shapes_of(group), key=_size, reverse=True)
        demands = [Demand(shape, 1, "placement_group", group.label, group.entity_id) for shape in shapes]
        apart = group.strategy == "STRICT_SPREAD"
        avoiding = set(group.occupied) if apart else set()
        opened_before = len(self.opened)
        placed: list[tuple[Bin, Demand]] = []
        for position, demand in enumerate(demands):
            place = pool.find(demand.shape, avoiding)
            if place is None:
                later = [] if apart else demands[position + 1 : position + _LOOK_AHEAD]
                chosen = self._choose(demand, later, elsewhere=False)
                if isinstance(chosen, Blocked):
                    self._undo(pool, placed, opened_before)
                    self._plan.blocked.append(chosen)
                    return
                place = pool.add(self._open(chosen))
            pool.take(place, demand.shape, 1)
            placed.append((place, demand))
            if apart:
                avoiding.add(place.name)
        for place, demand in placed:
            self._note(place, demand)

    def finish(self) -> Plan:
        for name, kind in self.opened.items():
            launch = self._plan.launches.setdefault(kind.name, Launch(kind.name))
            launch.count += 1
            self._plan.new_nodes[name] = kind.name
            launch.demands += self._causes[name]
        return self._plan

    def _undo(self, pool: Pool, placed: list[tuple[Bin, Demand]], opened_before: int) -> None:
        for place, demand in placed:
            pool.take(place, demand.shape, -1)
        while len(self.opened) > opened_before:
            self._counts[self.opened.popitem()[1].name] -= 1
            pool.pop()

    def _note(self, place: Bin, demand: Demand) -> None:
        self._plan.placements.append((place.name, demand))
        if place.name in self.opened:
            self._causes[place.name].append(demand)

    def _open(self, kind: Kind) -> Bin:
        name = f"new {len(self.opened)}"
        self.opened[name], self._causes[name] = kind, []
        self._counts[kind.name] += 1
        return Bin(name, kind.resources, kind.labels)

    def _obstacle(self, kind: Kind) -> str | None:
        if kind.name in self._backing_off:
            return "BACKING_OFF"
        if self._counts[kind.name] >= kind.max_workers or self._counts.total() >= self._limits.max_workers:
            return "MAX_WORKERS"
        return "UPSCALING_SPEED" if len(self.opened) >= self.may_launch else None

    def _choose(self, demand: Demand, later: Sequence[Demand], *, elsewhere: bool = True) -> Kind | Blocked:
        """`elsewhere`: the work can wait for room on a node that is not ours to launch."""
        shape = demand.shape
        capable = [kind for kind in self._limits.kinds.values() if shape.fits(kind.resources, kind.labels)]
        if not capable:
            return Blocked(demand, "NO_NODE_TYPE")
        if "GPU" not in shape.resources:
            # A GPU node is launched for such work only if nothing else could ever run it.
            plain = [kind for kind in capable if "GPU" not in kind.resources and kind.max_workers]
            others = self._unmanaged_without_gpu if elsewhere and demand.source != "request_resources" else ()
            if not plain and any(shape.fits(node.total, node.labels) for node in others):
                return Blocked(demand, "GPU_NODES_ONLY", [kind.name for kind in capable])
            capable = plain or capable
        obstacles = [self._obstacle(kind) for kind in capable]
        open_to_us = [kind for kind, obstacle in zip(capable, obstacles, strict=True) if obstacle is None]
        if not open_to_us:
            soonest_gone = next(
                r for r in ("UPSCALING_SPEED", "BACKING_OFF", "MAX_WORKERS") if r in obstacles
            )
            return Blocked(demand, soonest_gone, [kind.name for kind in capable])
        if len(open_to_us) == 1:
            return open_to_us[0]
        return max(open_to_us, key=lambda kind: _score(kind, [demand, *later]))


def _times(demand: Demand, count: int) -> Demand:
    return demand if count == demand.count else msgspec.structs.replace(demand, count=count)


def _size(shape: Shape) -> tuple[bool, int, int, list[int]]:
    """The hardest to place go first: those with GPUs, then with selectors, then the largest."""
    amounts = shape.resources
    main = [amounts.get(name, 0) for name in ("GPU", "CPU", "memory")]
    return "GPU" in amounts, len(shape.selector), len(amounts), main


def _shapes_of(group: Group) -> list[Shape]:
    if group.strategy != "STRICT_PACK":
        return group.bundles
    total: Counter[str] = Counter()
    selector: dict[str, str] = {}
    for bundle in group.bundles:
        total.update(bundle.resources)
        selector |= bundle.selector
    return [Shape(dict(total), selector)]


def _score(kind: Kind, demands: Sequence[Demand]) -> tuple[int, int, float, float]:
    """Fill one such node, and prefer: no special resource unused, priority, the fullest, the largest."""
    room = dict(kind.resources)
    for demand in demands:
        if (times := demand.shape.times_in(room)) and demand.shape.accepts(kind.labels):
            count = min(demand.count, times)
            for name, amount in demand.shape.resources.items():
                room[name] -= amount * count
    used = _shares_used(kind.resources, room)
    unused = sum(1 for name, share in used.items() if not share and name != "CPU")
    return -unused, kind.priority, round(sum(used.values()) / max(len(used), 1), 1), _weight(kind, used)


def _shares_used(total: Mapping[str, int], room: Mapping[str, int]) -> dict[str, float]:
    shares = {name: 1 - room[name] / amount for name, amount in total.items()}
    return {name: share for name, share in shares.items() if share or "memory" not in name}


def _weight(kind: Kind, used: Mapping[str, float]) -> float:
    """Among equally full nodes the larger wins, and among equally empty ones the smaller."""
    return sum(kind.resources[name] * (share - 0.5) for name, share in used.items() if "memory" not in name)
