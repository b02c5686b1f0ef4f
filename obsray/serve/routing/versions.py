"""One caller's choice among the versions of an application. No I/O, no locks, and no clock."""

import random

from obsray.base.tables import Recent
from obsray.serve.exceptions import DeploymentUnavailableError
from obsray.serve.routing.balancer import Ticket
from obsray.serve.versioning import Bond
from obsray.serve.wire import Table, VersionRoute, digest_of


class VersionChooser:
    """Gives each request a version, from one deployment's table. Its router's lock guards it."""

    def __init__(self, randomness: random.Random) -> None:
        self._random = randomness.random
        self._table = Table()
        self._named: dict[str, VersionRoute] = {}
        """By tag, by digest, and by the variant of each of its deployments."""
        self._open: list[VersionRoute] = []
        self.only: VersionRoute | None = None
        """The version of every new request, if there is no choice."""
        self._credit: dict[str, float] = {}
        self._ended: Recent[str, None] = Recent(1000)
        """Tags and variants that a fresh table did not have. Others may only be newer than our table."""

    def update(self, table: Table) -> None:
        self._table, self._named = table, {}
        for route in sorted(table.routes, key=lambda route: route.share):
            names = (route.tag, digest_of(route.tag), *(route.members if route.variant else ()))
            self._named |= dict.fromkeys(names, route)
        wanted = [route for route in table.routes if route.share and route.variant]
        # New requests do not wait for one version's replica while another version has one.
        staffed = {endpoint.variant for endpoint in table.endpoints}
        self._open = [route for route in wanted if route.variant in staffed] or wanted
        self.only = self._open[0] if len(self._open) == 1 else None
        self._credit = {route.tag: self._credit.get(route.tag, 0.0) for route in self._open}
        if len(self._open) > 1 and not any(self._credit.values()):
            self._credit[self._open[0].tag] = 2 * self._random() - 1

    def note_fresh(self, names: list[str]) -> None:
        """The table was fetched after calls with these tags and variants were made."""
        for name in names:
            if name not in self._named:
                self._ended.put(name, None)

    def choose(self, ticket: Ticket) -> None:
        """Leaves `ticket.route` empty if the request must wait for another table."""
        tag, bond, variant = ticket.origin
        epoch = self._table.epoch
        ticket.route, ticket.epoch = None, -epoch if bond is Bond.BACKGROUND else 0
        if tag:
            route = self._named.get(tag) or self._named.get(digest_of(tag))
            if bond is Bond.PREFERENCE:
                if route in self._open:
                    ticket.route, ticket.epoch = route, epoch
                    return
            elif route is not None and route.variant:
                ticket.route = route
                return
            elif route is None and tag not in self._ended:
                return
            elif bond is Bond.REQUEST or (
                bond is Bond.TASK and (route or digest_of(tag) in self._table.cut_short)
            ):
                raise DeploymentUnavailableError(self._refusal(tag, ended=route is None))
        if variant:
            ticket.route = self._named.get(variant)
            if ticket.route is not None or variant not in self._ended:
                return
        if self._open:
            ticket.route = self.only or self._next_in_turn()
            ticket.epoch = epoch

    def _next_in_turn(self) -> VersionRoute:
        """Each version gets its share to within one request, where chance would need thousands."""
        whole = sum(route.share for route in self._open)
        for route in self._open:
            self._credit[route.tag] += route.share / whole
        chosen = max(self._open, key=lambda route: self._credit[route.tag])
        self._credit[chosen.tag] -= 1
        return chosen

    def _refusal(self, tag: str, ended: bool) -> str:
        start = f"This request began in version {tag.partition(':')[0]} of its application, which"
        if ended:
            return (
                f"{start} has been replaced. To give requests longer to finish during a deploy, raise "
                "graceful_shutdown_timeout_s."
            )
        return f"{start} has no deployment {self._table.name!r}."
