"""Whose waiting work goes first: the higher priority, then the user who holds least, then that user's job that does.

What is held now cannot make shares equal where it does not divide evenly, as with four CPUs and three users. So
whoever has lately had more than the others counts as already holding a part of the largest request that waits, since
that is how uneven a division can be. The part is always less than the whole, so among equal tasks it only settles ties.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from obsray.base import resources
from obsray.base.resources import Amounts
from obsray.wire.messages.base import Party, Wait

Key = tuple[int, str] | Party
"""A user at one priority, or a job."""
Score = tuple[float, bool]

_HALF_LIFE = 300.0
_HALF_WEIGHT_SECONDS = 1.0
"""To have had one request's worth too much for this long counts as holding half a request."""
_NAMED = 5


def _by_user(held: Mapping[Party, Amounts]) -> dict[str, Amounts]:
    users: dict[str, Amounts] = {}
    for (_, user, _), amounts in held.items():
        resources.add(users.setdefault(user, {}), amounts)
    return users


class Excess:
    """For each resource that work waits for: how much more each user or job has had, in amount times seconds, than
    the waiting one that has had least.

    Users are compared with those of the same priority, and jobs with their user's other jobs. Time in which nobody
    waited does not count, so nobody pays for having used an idle cluster.
    """

    def __init__(self) -> None:
        self.of: dict[Key, dict[str, float]] = {}

    def advance(self, held: Mapping[Party, Amounts], wanted: Mapping[Party, Amounts], seconds: float) -> None:
        users, kept = _by_user(held), 0.5 ** (seconds / _HALF_LIFE)
        grown = {key: {name: value * kept for name, value in of.items()} for key, of in self.of.items()}
        rates: dict[Key, Amounts] = {party[:2]: users.get(party[1], {}) for party in (*held, *wanted)}
        for key, amounts in (*rates.items(), *held.items()):
            excess = grown.setdefault(key, {})
            for name, units in amounts.items():
                excess[name] = excess.get(name, 0.0) + units * seconds
        least: dict[tuple[object, str], float] = {}
        for party, amounts in wanted.items():
            for key, name in ((key, name) for key in (party[:2], party) for name in amounts):
                value = grown.get(key, {}).get(name, 0.0)
                least[key[:-1], name] = min(value, least.get((key[:-1], name), value))
        self.of = {}
        for key, excess in grown.items():
            for name, value in excess.items():
                if (more := value - least.get((key[:-1], name), value)) > 0:
                    self.of.setdefault(key, {})[name] = more


class _Contest(NamedTuple):
    """For some resources: the jobs that hold most of them, and the first of those that wait."""

    holding: dict[Party, Amounts]
    rivals: list[tuple[Party, Amounts]]


class Shares:
    """What each job holds and waits for, in the whole cluster, at one moment."""

    def __init__(
        self,
        totals: Mapping[str, int],
        held: Mapping[Party, Amounts],
        wanted: Mapping[Party, Amounts],
        excess: Mapping[Key, Mapping[str, float]],
        served: Collection[Key] = (),
    ) -> None:
        """Those that are not `served` have had nothing yet, and win ties."""
        self._totals, self._held, self._wanted = totals, held, wanted
        self._excess, self._served = excess, served
        self._users = _by_user(held)
        self._largest: Amounts = {}
        for name, units in (item for amounts in wanted.values() for item in amounts.items()):
            self._largest[name] = max(units, self._largest.get(name, 0))
        self._contests: dict[tuple[str, ...], _Contest] = {}

    def in_order(self, waiting: Sequence[tuple[Party, Amounts]]) -> list[int]:
        """The indexes of `waiting`, the one to be served first in front. Equals keep their order."""
        order = sorted(range(len(waiting)), key=lambda index: self._job_score(*waiting[index]))
        users: dict[Key, tuple[int, Score, int]] = {}
        for index in order:
            party, amounts = waiting[index]
            if party[:2] not in users:
                users[party[:2]] = (-party[0], self._user_score(party, amounts), index)
        return sorted(order, key=lambda index: users[waiting[index][0][:2]])

    def would_get(self, party: Party, amounts: Amounts, holder: Party, freed: Amounts) -> bool:
        """Whether `party` could come before `holder`, if that gave `freed` back and asked for it again."""
        if party[0] != holder[0]:
            return party[0] > holder[0]
        score = self._job_score if party[1] == holder[1] else self._user_score
        return score(party, amounts) <= score(holder, freed, freed)

    def is_owed(self, party: Party, other: Party, names: Collection[str]) -> bool:
        """Whether `party` has the higher priority, has had nothing yet, or has had clearly less of these."""
        if party[0] != other[0]:
            return party[0] > other[0]
        keys = (party, other) if party[1] == other[1] else (party[:2], other[:2])
        own, others = (self._excess.get(key, {}) for key in keys)
        return party not in self._served or any(
            others.get(name, 0.0) - own.get(name, 0.0) > self._largest.get(name, 0) * _HALF_WEIGHT_SECONDS
            for name in names
        )

    def comes_first(self, party: Party, amounts: Amounts) -> bool:
        """Whether other jobs wait for these resources too, and this one goes ahead of them."""
        rivals = [each for each in self._contest(tuple(amounts)).rivals if each[0] != party]
        return bool(rivals) and self.in_order([*rivals, (party, amounts)])[0] == len(rivals)

    def explained(self, wait: Wait, party: Party, amounts: Amounts) -> Wait:
        """Adds the other jobs that hold what this work waits for, and the one whose waiting work goes first."""
        holding, rivals = self._contest(tuple(amounts))
        largest = [other for other in holding if other != party][:_NAMED]
        waiting = [(party, amounts), *(each for each in rivals if each[0] != party)]
        first = waiting[self.in_order(waiting)[0]][0]
        attributes, sentences = dict(wait.attributes), [wait.message]
        if largest:
            attributes["jobs"] = [
                {**_named(each), "resources": resources.to_floats(holding[each])} for each in largest
            ]
            sentences.append(f"{_whose(largest[0])} holds {resources.describe(holding[largest[0]])}")
        if first != party:
            attributes["ahead"] = _named(first)
            because = "has a higher priority" if first[0] > party[0] else "has had a smaller share"
            sentences.append(f"{_whose(first)} waits too, and {because}")
        return Wait(wait.reason, ". ".join(sentences), attributes)

    def _contest(self, names: tuple[str, ...]) -> _Contest:
        """Worked out once, however many jobs are told of it."""
        if names not in self._contests:
            holding = [
                (party, shared)
                for party, held in self._held.items()
                if (shared := {name: held[name] for name in names if held.get(name, 0) > 0})
            ]
            holding.sort(key=lambda each: (-self._share(each[1]), each[0]))
            rivals = [each for each in self._wanted.items() if not each[1].keys().isdisjoint(names)]
            first = [rivals[index] for index in self.in_order(rivals)[:2]]
            self._contests[names] = _Contest(dict(holding[: _NAMED + 1]), first)
        return self._contests[names]

    def _share(self, amounts: Mapping[str, float]) -> float:
        return max((units / (self._totals.get(name) or 1) for name, units in amounts.items()), default=0.0)

    def _user_score(self, party: Party, amounts: Amounts, without: Amounts | None = None) -> Score:
        return self._score(party[:2], self._users.get(party[1], {}), amounts, without or {})

    def _job_score(self, party: Party, amounts: Amounts, without: Amounts | None = None) -> Score:
        return self._score(party, self._held.get(party, {}), amounts, without or {})

    def _score(self, key: Key, held: Amounts, amounts: Amounts, without: Amounts) -> Score:
        """Only the resources that are asked for count: to hold GPUs is no reason to get no CPU."""
        excess, counted = self._excess.get(key, {}), {}
        for name, units in amounts.items():
            more, step = excess.get(name, 0.0), max(units, self._largest.get(name, 0))
            weight = more / (more + step * _HALF_WEIGHT_SECONDS) if more > 0 else 0.0
            counted[name] = held.get(name, 0) - without.get(name, 0) + step * weight
        return self._share(counted), key in self._served


def summed(holdings: Iterable[tuple[Party, Amounts]]) -> dict[Party, Amounts]:
    held: dict[Party, Amounts] = {}
    for party, amounts in holdings:
        resources.add(held.setdefault(party, {}), amounts)
    return held


def _named(party: Party) -> dict[str, Any]:
    return {"job": party[2], "user": party[1], "priority": party[0]}


def _whose(party: Party) -> str:
    return f"Job {party[2]} of user {party[1]}" if party[1] else "Another job"
