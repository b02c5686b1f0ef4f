"""Hands out the permits that keep each job within its `max_resources`, on all nodes together.

A raylet starts no worker for such a job without a permit, and the GCS reserves no placement group without one.
Nothing here is stored. A GCS that starts grants nothing until every living node has said what it holds.
"""

import collections
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from obsray.base import resources
from obsray.base.resources import Amounts
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.scheduling import limits
from obsray.runtime.scheduling.outcomes import CLAIM_AFTER
from obsray.wire.messages.base import Holder, Terms
from obsray.wire.messages.control import Backlog, GroupSpec
from obsray.wire.messages.sharing import LimitUse, Permit, PermitNews, Permits

_LISTED = 20
_MOST_DOUBLINGS = 5
WARN_AFTER = 10.0
"""How long the same actors and placement groups must have left no room for some work before its job is told."""


class _Ask:
    """A request for a permit: a node's, or with no node a placement group's."""

    def __init__(self, node_id: str, permit: Permit, since: float) -> None:
        self.node_id, self.permit, self.since = node_id, permit, since
        self.granted = self.refused = False


class _OnNode:
    """One job's permits on one node."""

    def __init__(self) -> None:
        self.held: list[Permit] = []
        self.asks: dict[int, _Ask] = {}
        self.wanted: set[int] = set()
        self.told: LimitUse | None = None


class _Account:
    """One job's permits everywhere."""

    def __init__(self) -> None:
        self.nodes: dict[str, _OnNode] = {}
        self.groups: dict[str, _Ask] = {}
        self.keepers: dict[str, Amounts] = {}
        """The actors and placement groups that leave no room for some waiting work."""
        self.kept_since = 0.0
        self.warned = False

    def asks(self) -> Iterator[_Ask]:
        yield from self.groups.values()
        for node in self.nodes.values():
            yield from node.asks.values()

    def held(self) -> Iterator[tuple[str, Permit]]:
        """A node's bundles count by themselves once their group has been removed, until the work in them has gone."""
        yield from ((ask.node_id, ask.permit) for ask in self.asks() if ask.granted)
        for node_id, node in self.nodes.items():
            for permit in node.held:
                group = self.groups.get(permit.holder.entity_id)
                if group is None or not group.granted:
                    yield node_id, permit


class LimitTable:
    """What each job with limits holds and asks for. Only the GCS's loop touches it."""

    def __init__(self, effects: Effects, nodes: Iterable[str], warn: Callable[[str, str], None]) -> None:
        """`warn` takes an account, and a text for its drivers."""
        self.admitted_groups: list[str] = []
        """Those that had to wait, and now have their permits."""
        self._effects, self._warn = effects, warn
        self._unheard = set(nodes)
        self._accounts: dict[str, _Account] = {}
        self._versions: dict[str, int] = {}

    @property
    def knows_all(self) -> bool:
        return not self._unheard

    def hear(self, node_id: str, permits: Permits, *, opening: bool = False) -> None:
        """In a new session the node is told everything again."""
        changed = [name for name, account in self._accounts.items() if node_id in account.nodes]
        if permits.version > self._versions.get(node_id, 0):
            self._versions[node_id] = permits.version
            changed += self._replace(node_id, permits)
        if opening:
            self._repeat(node_id)
        self._settle_after(node_id, changed)

    def node_died(self, node_id: str) -> None:
        self._versions.pop(node_id, None)
        changed = [name for name, account in self._accounts.items() if account.nodes.pop(node_id, None)]
        self._settle_after(node_id, changed)

    def admit(self, spec: GroupSpec, *, already: bool = False) -> bool:
        """Whether the group has its permit. If not, it waits for one. `already`: an earlier GCS granted it."""
        if not (amounts := limits.of_group(spec)):
            return True
        groups = self._accounts.setdefault(spec.terms.account, _Account()).groups
        if spec.group_id not in groups:
            holder = Holder("placement_group", spec.group_id, spec.name, amounts)
            permit = Permit(0, spec.terms, amounts, holder, lasting=True)
            groups[spec.group_id] = _Ask("", permit, self._effects.now())
            groups[spec.group_id].granted = already
            self._settle(spec.terms.account)
        return groups[spec.group_id].granted

    def release(self, spec: GroupSpec) -> None:
        account = self._accounts.get(spec.terms.account)
        if account is not None and account.groups.pop(spec.group_id, None) is not None:
            self._settle(spec.terms.account)

    def tick(self) -> None:
        """Keeps the nodes where work waits up to date on who holds the limit."""
        for name, account in self._accounts.items():
            waiting = {ask.node_id for ask in account.asks() if ask.refused and not ask.granted}
            use = self.use(name) if waiting else None
            for node_id, node in account.nodes.items():
                if use is not None and node_id in waiting and node.told != use:
                    node.told = use
                    self._effects.send(node_id, PermitNews([], [], [], [use]))
            if not account.warned:
                self._warn_if_shut_out(name, account)

    def use(self, name: str) -> LimitUse:
        held = list(self._accounts.get(name, _Account()).held())
        holders = [(node_id, replace(each.holder, resources=each.amounts)) for node_id, each in held]
        named = [each for each in holders if each[1].entity_id and each[1].resources]
        named.sort(key=lambda each: (each[1].entity == "worker", each[1].entity_id))
        return LimitUse(name, _total(permit for _, permit in held), named[:_LISTED])

    def held(self) -> dict[str, Amounts]:
        return {name: _total(each for _, each in account.held()) for name, account in self._accounts.items()}

    def has_permit(self, spec: GroupSpec) -> bool:
        ask = self._accounts.get(spec.terms.account, _Account()).groups.get(spec.group_id)
        return ask is not None and ask.granted

    def _warn_if_shut_out(self, name: str, account: _Account) -> None:
        """The program may yet end one of them, so this is no error. But no task that ends will make room."""
        waiting = [ask.permit for ask in account.asks() if ask.refused and not ask.granted]
        keepers: dict[str, Amounts] = {}
        kept: Amounts = {}
        for _, each in account.held() if waiting else ():
            if each.lasting and each.holder.entity != "worker":
                resources.add(keepers.setdefault(each.holder.entity_id, {}), each.amounts)
                resources.add(kept, each.amounts)
        permit = next((each for each in waiting if not _fits(each, kept)), None)
        if permit is None or keepers != account.keepers:
            account.keepers, account.kept_since = keepers if permit else {}, self._effects.now()
        elif self._effects.now() - account.kept_since >= WARN_AFTER:
            account.warned = True
            self._warn(name, limits.shut_out(permit, kept))

    def _replace(self, node_id: str, permits: Permits) -> list[str]:
        before = {name: account.nodes.pop(node_id, None) for name, account in self._accounts.items()}
        nodes: dict[str, _OnNode] = collections.defaultdict(_OnNode)
        for permit in permits.held:
            nodes[permit.terms.account].held.append(permit)
        for permit in permits.asked:
            old = before.get(permit.terms.account)
            ask = (old and old.asks.get(permit.number)) or _Ask(node_id, permit, self._effects.now())
            nodes[permit.terms.account].asks[permit.number] = ask
        for name, node in nodes.items():
            if (old := before.get(name)) is not None:
                node.wanted, node.told = old.wanted & {each.number for each in node.held}, old.told
            self._accounts.setdefault(name, _Account()).nodes[node_id] = node
        return list(nodes)

    def _repeat(self, node_id: str) -> None:
        for account in self._accounts.values():
            if (node := account.nodes.get(node_id)) is not None:
                node.wanted, node.told = set(), None
                for ask in node.asks.values():
                    ask.refused = False
                if granted := [number for number, ask in node.asks.items() if ask.granted]:
                    self._effects.send(node_id, PermitNews(granted, [], [], []))

    def _settle_after(self, node_id: str, changed: list[str]) -> None:
        if node_id in self._unheard:
            self._unheard.remove(node_id)
            changed = list(self._accounts)
        for name in dict.fromkeys(changed):
            self._settle(name)

    def _settle(self, name: str) -> None:
        account = self._accounts[name]
        if not (account.nodes or account.groups):
            del self._accounts[name]
            return
        if not self.knows_all:
            for ask in account.groups.values():
                ask.refused = True
            return
        news: dict[str, PermitNews] = collections.defaultdict(lambda: PermitNews([], [], [], []))
        granted, waiting = _decide(account)
        for ask in granted:
            ask.granted = True
            news[ask.node_id].granted.append(ask.permit.number)
            if not ask.node_id and ask.refused:
                self.admitted_groups.append(ask.permit.holder.entity_id)
        for ask in waiting:
            if not ask.refused:
                ask.refused = True
                news[ask.node_id].refused.append(ask.permit.number)
        for node_id, number in _in_the_way(account, waiting):
            account.nodes[node_id].wanted.add(number)
            news[node_id].wanted.append(number)
        for node_id, message in news.items():
            if node_id and message.refused:
                message.uses.append(use := self.use(name))
                account.nodes[node_id].told = use
            if node_id:
                self._effects.send(node_id, message)


class Headroom:
    """Tells the waiting work that a new node could start from the work that its job's limit holds back."""

    def __init__(self, held: dict[str, Amounts]) -> None:
        self._held = {name: dict(amounts) for name, amounts in held.items()}

    def take(self, terms: Terms, amounts: Amounts, count: int = 1) -> int:
        """How many of `count` fit."""
        held = self._held.setdefault(terms.account, {})
        for name, units in amounts.items():
            count = max(0, min(count, (terms.limits[name] - held.get(name, 0)) // units))
        resources.add(held, amounts, count)
        return count

    def split(self, backlog: Iterable[Backlog]) -> Iterator[Backlog]:
        for entry in backlog:
            count = entry.count
            if entry.terms is not None and entry.reason != "JOB_LIMIT":
                count = self.take(entry.terms, limits.counted(entry.terms, entry.demand), count)
            if count:
                yield replace(entry, count=count)
            if count < entry.count:
                yield replace(entry, count=entry.count - count, reason="JOB_LIMIT")


def _total(permits: Iterable[Permit]) -> Amounts:
    total: Amounts = {}
    for permit in permits:
        resources.add(total, permit.amounts)
    return total


def _decide(account: _Account) -> tuple[list[_Ask], list[_Ask]]:
    """Which requests are granted now, and which wait.

    Tasks that want to go on come first. Then the oldest, but deeper tasks have a start on others, since each parent
    that begins may block in a process of its own. That start doubles with each one that has. Room is kept for a
    request as it comes free, unless what is in its way is not likely to end.
    """
    held = [permit for _, permit in account.held()]
    taken, staying = _total(held), _total(permit for permit in held if permit.lasting)
    start = CLAIM_AFTER * 2 ** min(sum(permit.blocked for permit in held), _MOST_DOUBLINGS)
    asks = [ask for ask in account.asks() if not ask.granted]
    asks.sort(key=lambda ask: (not ask.permit.resumes, ask.since - ask.permit.depth * start))
    granted: list[_Ask] = []
    waiting: list[_Ask] = []
    for ask in asks:
        permit = ask.permit
        fits = _fits(permit, taken)
        (granted if fits else waiting).append(ask)
        if fits or _fits(permit, staying):
            resources.add(taken, permit.amounts)
            resources.add(staying, permit.amounts if permit.lasting or not fits else {})
    return granted, waiting


def _fits(permit: Permit, beside: Amounts) -> bool:
    allowed = permit.terms.limits
    return all(beside.get(name, 0) + units <= allowed[name] for name, units in permit.amounts.items())


def _in_the_way(account: _Account, waiting: list[_Ask]) -> Iterator[tuple[str, int]]:
    """Leases that should be given back between tasks, and have not been asked for yet."""
    sources: dict[str, set[int]] = collections.defaultdict(set)
    for ask in waiting:
        for name in ask.permit.amounts:
            sources[name].add(ask.permit.source)
    for node_id, node in account.nodes.items() if waiting else ():
        for permit in node.held:
            others = any(sources[name] - {permit.source} for name in permit.amounts)
            if others and permit.holder.entity == "worker" and permit.number not in node.wanted:
                yield node_id, permit.number
