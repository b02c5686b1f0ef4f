"""Finds waits that can never end.

Every waiter begins as stuck, and is cleared once what is not stuck would be enough for it. Whatever the
record leaves open counts as able to finish, so a deadlock may be missed but is never invented.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set as AbstractSet
from typing import NamedTuple, Protocol

from obsray.explain import wording
from obsray.explain.evidence import Event, Record

MOST_WAITERS = 20_000
MOST_STEPS = 64
LISTED_HOLDERS = 20
"""A wait names this many holders at most, so a full list may be a partial one."""


class Situation(Protocol):
    """The cluster at one moment."""

    def blocked(self) -> Mapping[str, Event]:
        """For each task that is inside `get` or `wait`, its `task.blocked`."""

    def running(self) -> Sequence[Record]: ...

    def living_nodes(self) -> Sequence[Record]: ...

    def several(self, entity_ids: Collection[str]) -> Mapping[str, Record]: ...

    def wait_of(self, entity_id: str) -> Event | None:
        """The `waiting` event of a queue, actor or placement group, while it holds."""

    def may_grow(self) -> bool:
        """Whether something may still add a node."""


class Wait(NamedTuple):
    """One entity's wait, and the ids of those that it waits for (`on`), which are called its blockers."""

    record: Record
    kind: str
    """`resources`, or a key of `_VERBS`."""
    on: Sequence[str]
    can_end: Callable[[AbstractSet[str]], bool]
    """Whether it ends although everything in the given set never does."""
    resources: Mapping[str, float] = {}
    through_groups: Collection[str] = ()
    """The blockers that hold those resources by running in a placement group."""
    limits: Mapping[str, float] = {}
    """Its job's `max_resources`, if that is what it waits for."""


class Step(NamedTuple):
    """One wait in a cycle, and the blocker through which the cycle goes on. It prints as a sentence."""

    wait: Wait
    blocker: Record

    def __str__(self) -> str:
        waiter, blocker = wording.titled(self.wait.record), wording.named(self.blocker)
        if self.wait.kind == "resources":
            holder = f"the actor of {blocker}" if self.blocker.attributes.get("actor") else blocker
            if self.blocker.entity_id in self.wait.through_groups:
                holder = f"the placement group of {blocker}"
            said = f"{waiter} needs {wording.resources(self.wait.resources)}, which {holder} holds."
            limit = f" Its job's max_resources allows {wording.resources(self.wait.limits)}."
            return said + limit * bool(self.wait.limits)
        return f"{waiter} {_VERBS[self.wait.kind]} {blocker}."


_VERBS = {
    "blocked": "is blocked, waiting for the result of",
    "argument": "needs as an argument the result of",
    "actor": "waits for its actor, which is busy with",
    "behind": "may not start before an earlier call from the same caller,",
    "start": "waits for the start of its actor,",
    "constructor": "is still in its constructor,",
    "group": "waits for its placement group,",
}


class Deadlocks:
    """The waiters that are stuck, and the cycles that hold them."""

    def __init__(self, situation: Situation) -> None:
        self._waits = _WaitGraph(situation).explore() if situation.blocked() else {}
        self.stuck = _never_ending(self._waits)

    def cycle_through(self, entity_id: str) -> list[Step]:
        """The shortest one. Empty for what is not stuck, or only waits behind a cycle."""
        came_from: dict[str, str] = {}
        frontier = deque([entity_id] if entity_id in self.stuck else [])
        while frontier and entity_id not in came_from:
            waiter = frontier.popleft()
            for blocker in self._blockers(waiter):
                if blocker not in came_from:
                    came_from[blocker] = waiter
                    frontier.append(blocker)
        steps: list[Step] = []
        blocker = entity_id
        while entity_id in came_from and (not steps or blocker != entity_id):
            steps.append(Step(self._waits[came_from[blocker]], self._waits[blocker].record))
            blocker = came_from[blocker]
        return steps[::-1]

    def cycles(self) -> list[list[Step]]:
        """One for each set of waiters that hold one another up, beginning at a blocked task."""
        found: list[list[Step]] = []
        covered: set[str] = set()
        for waiter in sorted(self.stuck):
            if self._waits[waiter].kind != "blocked" or waiter in covered:
                continue
            if cycle := self.cycle_through(waiter):
                found.append(cycle)
                covered |= self._reachable(waiter)
        return found

    def _blockers(self, waiter: str) -> list[str]:
        return [blocker for blocker in self._waits[waiter].on if blocker in self.stuck]

    def _reachable(self, start: str) -> set[str]:
        seen, frontier = {start}, [start]
        while frontier:
            fresh = set(self._blockers(frontier.pop())) - seen
            seen |= fresh
            frontier += fresh
        return seen


def is_full(actor: Record, calls: Sequence[str], blocked: Mapping[str, Event]) -> bool:
    """Whether no call starts until one of these ends. A plain `get` stops an async actor's whole loop."""
    stopped = any(blocked[call].attributes.get("stops_loop") for call in calls if call in blocked)
    return stopped or len(calls) >= actor.attributes.get("max_concurrency", 1)


def advice(cycle: Sequence[Step]) -> str:
    kinds = {step.wait.kind for step in cycle}
    if any(step.wait.limits for step in cycle):
        return (
            "The work that waits holds all that its job may, so the awaited work cannot start. Make the waiting work "
            "ask for less, or start the job with a higher max_resources."
        )
    if "resources" in kinds and any(step.wait.record.entity != "task" for step in cycle):
        return (
            "The work that waits holds resources that its own actors or placement groups need. Run fewer of them "
            "at once, make each hold less while it waits, or add a node."
        )
    if "resources" in kinds:
        return (
            "The work that waits holds resources that the awaited work needs. Make the waiting work ask for less, "
            "have it return the reference instead of calling get, or add a node."
        )
    if "actor" in kinds:
        return (
            "An actor cannot take a call while it is blocked in another. Return the reference instead of "
            "calling get, await it in an async method, or raise max_concurrency."
        )
    return "Cancel one of these tasks to break the cycle. Then change the code so that they do not wait for each other."


def _never_ending(waits: Mapping[str, Wait]) -> set[str]:
    waiters_of = defaultdict(list)
    for waiter, wait in waits.items():
        for blocker in wait.on:
            waiters_of[blocker].append(waiter)
    stuck = set(waits)
    doubtful = set(waits)
    while doubtful:
        waiter = doubtful.pop()
        if waiter in stuck and waits[waiter].can_end(stuck):
            stuck.remove(waiter)
            doubtful.update(waiters_of[waiter])
    return stuck


def _needing(record: Record, kind: str, on: Sequence[str], spare: int = 0) -> Wait:
    """A wait that can do without `spare` of its blockers."""
    return Wait(record, kind, on, lambda stuck: sum(blocker in stuck for blocker in on) <= spare)


class _Holding(NamedTuple):
    """Resources on a node that are not given back while a task is stuck."""

    task: str
    holder: str
    node: str
    held: Mapping[str, float]
    is_bundle: bool


class _WaitGraph:
    """Finds who waits for whom, starting from the blocked tasks."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._blocked = situation.blocked()
        self._calls: dict[str, list[Record]] = defaultdict(list)
        self._blocked_tasks: list[Record] = []
        for task in situation.running():
            if actor := task.attributes.get("actor"):
                self._calls[actor].append(task)
            if task.entity_id in self._blocked:
                self._blocked_tasks.append(task)
        self._actors = dict(situation.several(list(self._calls)))

    def explore(self) -> dict[str, Wait]:
        waits: dict[str, Wait] = {}
        seen = set(self._blocked)
        frontier = set(seen)
        for _ in range(MOST_STEPS):
            if not frontier or len(seen) > MOST_WAITERS:
                break
            records = self._situation.several(frontier).values()
            found = [wait for record in records if (wait := self._wait_of(record))]
            waits.update((wait.record.entity_id, wait) for wait in found)
            frontier = {blocker for wait in found for blocker in wait.on} - seen
            seen |= frontier
        return waits

    def _wait_of(self, record: Record) -> Wait | None:
        if record.entity == "task" and record.state == "RUNNING":
            return self._in_get(record)
        if record.state not in ("PENDING", "RESTARTING", "RESCHEDULING"):
            return None
        if record.entity == "actor" and (constructor := self._calls.get(record.entity_id)):
            return _needing(record, "constructor", [constructor[0].entity_id])
        arguments = self._situation.several(record.attributes.get("arguments") or ()).values()
        if lacking := [task.entity_id for task in arguments if task.state in ("PENDING", "RUNNING")]:
            return _needing(record, "argument", lacking)
        if record.entity != "task":
            return self._unplaced(record, record.entity_id)
        if actor := record.attributes.get("actor"):
            return self._for_actor(record, actor)
        return self._unplaced(record, record.attributes.get("queue") or "")

    def _in_get(self, task: Record) -> Wait | None:
        event = self._blocked.get(task.entity_id)
        if event is None or event.attributes.get("timeout") is not None:
            return None
        targets = event.attributes.get("targets") or []
        total = event.attributes.get("total", len(targets))
        spare = max(total - event.attributes.get("needed", total), 0)
        return _needing(task, "blocked", targets, spare) if targets else None

    def _for_actor(self, call: Record, actor_id: str) -> Wait | None:
        wait = self._situation.wait_of(call.attributes.get("queue") or "")
        earlier = wait.attributes.get("behind") if wait else None
        if (
            earlier
            and (ahead := self._situation.several([earlier]).get(earlier))
            and ahead.started < call.started
        ):
            return _needing(call, "behind", [earlier])
        actor = self._actors.get(actor_id)
        if actor is None or actor.state != "ALIVE":
            return _needing(call, "start", [actor_id])
        busy = [task.entity_id for task in self._calls[actor_id]]
        if not is_full(actor, busy, self._blocked):
            return None
        return _needing(call, "actor", busy, spare=len(busy) - 1)

    def _unplaced(self, record: Record, waiting_id: str) -> Wait | None:
        event = self._situation.wait_of(waiting_id)
        if event is None:
            return None
        group = event.attributes.get("placement_group")
        if event.reason == "PLACEMENT_GROUP" and group:
            return _needing(record, "group", [group])
        if event.reason == "JOB_LIMIT":
            return self._within_limit(record, event)
        if event.reason != "RESOURCES_BUSY":
            return None
        if group and record.entity != "placement_group":
            return self._within_group(record, event)
        return None if self._situation.may_grow() else self._among_nodes(record, event)

    def _holdings(self, asked: Collection[str]) -> Iterable[tuple[Record, str, Mapping[str, float]]]:
        """Each blocked task, what holds resources because of it, and those resources."""
        for task in self._blocked_tasks:
            if actor := self._actors.get(task.attributes.get("actor") or ""):
                holder, held = actor.entity_id, actor.attributes.get("resources") or {}
            else:
                # A blocked task has given its CPU back.
                holder, held = task.entity_id, {**(task.attributes.get("resources") or {}), "CPU": 0}
            if any(held.get(name) for name in asked):
                yield task, holder, held

    def _node_holdings(self, asked: Collection[str]) -> Iterable[_Holding]:
        """A placement group keeps all its bundles for as long as anything in it is stuck, whatever that holds."""
        in_groups = set()
        for task in self._blocked_tasks:
            member = self._actors.get(task.attributes.get("actor") or "", task)
            group_id = member.attributes.get("placement_group")
            group = self._situation.several([group_id]).get(group_id) if group_id else None
            if group is not None and group.state == "CREATED":
                in_groups.add(task.entity_id)
                places = zip(group.attributes["bundle_nodes"], group.attributes["bundles"], strict=True)
                for index, (node, held) in enumerate(places):
                    if any(held.get(name) for name in asked):
                        yield _Holding(task.entity_id, f"{group_id} {index}", node, held, True)
        for task, holder, held in self._holdings(asked):
            if task.entity_id not in in_groups:
                yield _Holding(task.entity_id, holder, task.node_id or "", held, False)

    def _among_nodes(self, record: Record, event: Event) -> Wait | None:
        first = event.attributes.get("resources") or {}
        objections = event.attributes.get("nodes") or {}
        totals = {
            node.entity_id: node.attributes.get("resources") or {} for node in self._situation.living_nodes()
        }
        fitting = [
            node
            for node, total in totals.items()
            if _covers(total, first) and objections.get(node, "busy").endswith("busy")
        ]
        # A new group is placed whole, so the nodes together must also have room for all of it.
        bundles = record.attributes.get("bundles") or [] if record.state == "PENDING" else []
        asked = {
            name: sum(each.get(name, 0) for each in bundles) for bundle in bundles for name in bundle
        } or first
        holdings = [
            each for each in self._node_holdings(asked) if each.node in (totals if bundles else fitting)
        ]

        def can_end(stuck: AbstractSet[str]) -> bool:
            left = {node: dict(total) for node, total in totals.items()}
            for each in {each.holder: each for each in holdings if each.task in stuck}.values():
                for name in asked:
                    left[each.node][name] = left[each.node].get(name, 0) - each.held.get(name, 0)
            together = {name: sum(rest.get(name, 0) for rest in left.values()) for name in asked}
            return any(_covers(left[node], first) for node in fitting) and _covers(together, asked)

        on = list(dict.fromkeys(each.task for each in holdings))
        through_groups = {each.task for each in holdings if each.is_bundle}
        return Wait(record, "resources", on, can_end, asked, through_groups) if on else None

    def _within_limit(self, record: Record, event: Event) -> Wait | None:
        """Only if the holders that are named account for all that the job holds."""
        holders, held = event.attributes.get("holders") or (), event.attributes.get("held") or {}
        named = {name: sum(holder["resources"].get(name, 0) for holder in holders) for name in held}
        wait = self._within_group(record, event) if _covers(named, held) else None
        return wait and wait._replace(limits=event.attributes.get("max_resources") or {})

    def _within_group(self, record: Record, event: Event) -> Wait | None:
        asked = event.attributes.get("resources") or {}
        holders = [holder["entity_id"] for holder in event.attributes.get("holders") or ()]
        blocked_task_of = {
            key: task.entity_id
            for task, holder, _ in self._holdings(asked)
            for key in (holder, self._blocked[task.entity_id].worker_id)
        }
        if not 0 < len(holders) < LISTED_HOLDERS or any(holder not in blocked_task_of for holder in holders):
            return None
        on = [blocked_task_of[holder] for holder in holders]
        return _needing(record, "resources", on, spare=len(on) - 1)._replace(resources=asked)


def _covers(available: Mapping[str, float], asked: Mapping[str, float]) -> bool:
    return all(available.get(name, 0) + 1e-6 >= quantity for name, quantity in asked.items())
