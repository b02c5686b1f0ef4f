"""This process's connection to a cluster. Any layer may look here, without loading the runtime."""

from typing import TYPE_CHECKING

from obsray.base import exceptions

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

session: "Session | None" = None
"""Only the session itself sets this. Read it as `current.session`, since an imported copy would go stale."""
forked_from: str | None = None
"""In a forked child: the address of the cluster that its parent is part of."""


def is_remote_driver() -> bool:
    """Whether this process is connected by `ray://`, and so shares no disk with the cluster."""
    return session is not None and session.remote_address is not None


def require_session() -> "Session":
    if session is None:
        raise exceptions.RaySystemError("obsray has not been started here: call obsray.init() first")
    return session
