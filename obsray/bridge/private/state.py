"""Daft asks which node each of its actors is on."""

from typing import Any

from obsray.api.lifecycle import ensure_session
from obsray.wire.endpoint import node_of
from obsray.wire.messages.control import WatchActor


def actors(actor_id: str) -> dict[str, Any]:
    status = ensure_session().call_gcs(WatchActor(actor_id, -1))
    return {
        "ActorID": actor_id,
        "State": status.state,
        "Address": {"NodeID": status.address and node_of(status.address)},
    }
