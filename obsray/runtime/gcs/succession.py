"""How a head came to run its cluster: what its supervisor finds out, and tells its GCS."""

from typing import Literal

import msgspec

from obsray.base.layout import HeadInfo

Cause = Literal["LEASE_EXPIRED", "HANDED_OVER", "REBOOTED", "HEAD_DIED"]


class Replaced(Exception):
    """Another head holds the lease."""


class Charter(msgspec.Struct):
    """What every head of a cluster has in common."""

    cluster_id: str
    token: str
    started: int
    obsray_version: str
    python_version: str


class Succession(msgspec.Struct):
    """Why this head carries on a cluster that another began."""

    epoch: int
    cause: Cause
    since: int
    """The earlier head's last sign of life, in Unix nanoseconds."""
    previous: HeadInfo | None = None
    dead_nodes: list[str] = []
    """Other nodes that are known to have died with it."""


class Enrolment(msgspec.Struct):
    """What a head with `--state` finds as it starts. With neither of the last two, it has begun a new cluster."""

    charter: Charter
    succession: Succession | None = None
    active: HeadInfo | None = None
    """The head that it stands by for."""
