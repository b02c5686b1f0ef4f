"""What callers, replicas and the controller say to each other. The per-request parts are plain tuples."""

from typing import Any

from msgspec import Struct

import obsray
from obsray.api.call_parts import Trace
from obsray.serve.config import BackpressureConfig
from obsray.serve.series import Series

NAMESPACE = "serve"
CONTROLLER = "SERVE_CONTROLLER_ACTOR"
ADMIN_KEY = b"admin"

INGRESS = ""
"""In place of a deployment's name: the ingress of whichever version gets the request."""

Header = tuple[str, str, str, str, str, float, float, str, str, int]
"""Call id, request id, method, route, model id, seconds queued so far, seconds it may wait for a slot,
the tag of its version, the variant that it expects, and the epoch of the table that routed it.
The epoch is negated for a background call, and is 0 for a call that another request waits for."""

Reply = tuple[int, int, Any]
"""One of the five below, the replica's ongoing requests, and the result or the next items."""

DONE, MORE, BUSY, LEAVING, STALE = range(5)

HttpRequest = tuple[Header, Trace, dict[str, Any], bytes]
"""One of several in a call: with its ASGI scope and its body."""

Answers = dict[str, tuple[int, Any]]
"""By call id: one of the five, and the response's first messages, which may be pickled."""

DRAINED = "Serve stopped this replica, which had answered every request that it took"
"""Why a replica's actor is killed once it has drained. No call that fails with this has run."""

STREAM_LEASE_S = 60.0
"""A replica ends a stream whose caller has been silent for this long, as a dead one is."""


class Endpoint(Struct):
    """A replica that takes requests."""

    id: str
    actor: Any
    node_id: str | None
    max_ongoing: int
    models: list[str]
    variant: str = ""


class VersionRoute(Struct, frozen=True):
    """Where one version of an application sends the requests for one deployment."""

    tag: str
    """`number:digest`. Two versions with the same digest have the same variants, and so answer alike."""
    share: float
    """Of the requests that have no version yet."""
    variant: str
    """Empty if this version lacks the deployment."""
    members: tuple[str, ...] = ()
    """The variants of all its deployments."""


def digest_of(tag: str) -> str:
    return tag.rpartition(":")[2]


class Table(Struct):
    """All that a caller knows of a deployment."""

    version: tuple[int, int] = (0, 0)
    """The controller's start time, and a counter."""
    endpoints: list[Endpoint] = []
    unavailable: str = ""
    """Why no replica is to be expected."""
    max_queued: int = -1
    backpressure: BackpressureConfig | None = None
    reporting: tuple[float, float] | None = None
    """The interval and look-back period of load reports, if it autoscales."""
    name: str = ""
    """The deployment's, also in the table of `INGRESS`."""
    routes: list[VersionRoute] = []
    epoch: int = 0
    """Rises when a version is closed to new requests. Replicas refuse those that an older table sent."""
    cut_short: list[str] = []
    """The digests of recent versions that were ended while requests still ran in them."""
    trial: str = ""
    """The id of a canary trial that wants figures."""


class Report(Struct):
    """One sender's whole look-back period, with times relative to when it was sent."""

    sender: str
    from_replica: bool
    running: Series
    queued: Series = []
    custom: dict[str, Series] = {}


class Route(Struct, frozen=True):
    """A path prefix, and the application that gets its requests."""

    prefix: str
    app: str


def find_controller() -> Any:
    """The controller's handle, or `None` if Serve is not running."""
    try:
        return obsray.get_actor(CONTROLLER, namespace=NAMESPACE)
    except ValueError:
        return None


def actor_is_lost(error: BaseException, actor: Any) -> bool:
    """Whether the called actor itself has gone, rather than one that it called or that made an argument."""
    errors = obsray.exceptions
    own = isinstance(error, errors.RayActorError) and not isinstance(error, errors.RayTaskError)
    return own and actor is not None and getattr(error, "actor_id", None) == actor._actor_id.hex()


def never_ran(error: BaseException, actor: Any) -> bool:
    """Whether a call was lost with its replica before it began, so that another replica may take it."""
    if not actor_is_lost(error, actor):
        return False
    return not getattr(error, "may_have_run", True) or DRAINED in str(error)
