"""One caller's figures for a canary's trial."""

import copy

from obsray.serve.canary import Tally, bucket
from obsray.serve.routing.balancer import Ticket


class TrialCounter:
    """Counts the new requests of each version. Its router's lock guards it."""

    def __init__(self, trial_id: str) -> None:
        self.id = trial_id
        self.running: dict[Ticket, float] = {}
        """When each request that has no answer yet was made."""
        self._answered: dict[Ticket, float] = {}
        self._tallies: dict[str, Tally] = {}

    def answered(self, ticket: Ticket, now: float) -> None:
        """A stream's latency is the time to its first part."""
        if (began := self.running.pop(ticket, None)) is not None:
            self._answered[ticket] = now - began

    def ended(self, ticket: Ticket, now: float, error: str) -> None:
        latency, began = self._answered.pop(ticket, None), self.running.pop(ticket, None)
        if ticket.route is None or (latency is None and began is None):
            return
        tally = self._tallies.setdefault(ticket.route.tag, Tally())
        if error:
            tally.errors += 1
            tally.example = tally.example or error
        elif latency is not None:
            _add(tally.answered, latency)
        elif began is not None:
            _add(tally.unanswered, now - began)

    def tallies(self, now: float) -> dict[str, Tally]:
        """By the version's tag, for the whole trial so far."""
        tallies = copy.deepcopy(self._tallies)
        for ticket, began in self.running.items():
            if ticket.route is not None:
                _add(tallies.setdefault(ticket.route.tag, Tally()).unanswered, now - began)
        for ticket, latency in self._answered.items():
            if ticket.route is not None:
                _add(tallies.setdefault(ticket.route.tag, Tally()).answered, latency)
        return tallies


def _add(counts: dict[int, int], seconds: float) -> None:
    index = bucket(seconds)
    counts[index] = counts.get(index, 0) + 1
