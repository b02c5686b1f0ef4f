"""Requests that have the right types and make no sense. They are refused before anything changes."""

from obsray.wire.messages import control
from obsray.wire.messages.base import Message

_LONGEST_DRAIN = 1e9


def fault_in(request: Message) -> str | None:
    match request:
        case control.CreateGroup(spec=group):
            if not group.bundles or not all(bundle and min(bundle.values()) > 0 for bundle in group.bundles):
                return "a placement group needs bundles, and each needs a positive amount of some resource"
            if len(group.selectors) not in (0, len(group.bundles)):
                return "a placement group needs one label selector for each bundle, or none"
        case control.RegisterActor(spec=actor):
            if actor.owner.count("@") < 2:
                return f"{actor.owner!r} is not the address of an actor's creator"
            if min(actor.demand.resources.values(), default=0) < 0:
                return "an actor cannot ask for a negative amount of a resource"
        case control.DrainNode(deadline_seconds=seconds) if seconds is not None:
            if not 0 <= seconds <= _LONGEST_DRAIN:
                return (
                    f"a drain's deadline must be between 0 and {_LONGEST_DRAIN:,.0f} seconds, not {seconds}"
                )
    return None
