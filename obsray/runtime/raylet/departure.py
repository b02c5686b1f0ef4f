"""How a node ends. Signals, drains and the GCS's verdict all enter here, in any order, any number of times.

    SERVING ─▶ DRAINING ─▶ STOPPING ─▶ LEAVING ─▶ GONE

No I/O. Each wait has a time limit, so a node that has begun to leave does leave.
"""

from collections.abc import Callable
from typing import Literal, Protocol

from obsray.wire.messages.base import Failure, Holder

_STOPPING_SECONDS = 10.0
_LEAVING_SECONDS = 5.0


class Node(Protocol):
    """What a departure asks of its raylet."""

    def now(self) -> float: ...
    def remaining(self) -> list[Holder]:
        """Workers and drivers that are still here."""

    def retire_idle_workers(self) -> None: ...
    def hand_over_objects(self) -> bool:
        """Copy stored objects to other nodes. True when none is left to copy."""

    def stop_workers(self, failure: Failure) -> bool:
        """True when none is left."""

    def leave(self, failure: Failure, remaining: list[Holder], then: Callable[[], None]) -> None: ...
    def exit(self, failure: Failure) -> None: ...


class Departure:
    """How far this node has come in leaving the cluster, and why it leaves. Only the raylet's loop touches it."""

    def __init__(self, node: Node, exit_seconds: float = 0.0) -> None:
        self._exit_seconds = exit_seconds
        self.phase: Literal["SERVING", "DRAINING", "STOPPING", "LEAVING", "GONE"] = "SERVING"
        self.failure = Failure("SHUTDOWN", "the node was stopped")
        self._node = node
        self._until = 0.0
        self._remaining: list[Holder] = []
        self._tell_gcs = True

    def drain(self, seconds: float) -> None:
        if self.phase == "SERVING":
            self.phase, self._until = "DRAINING", self._node.now() + seconds
        elif self.phase == "DRAINING":
            self._until = min(self._until, self._node.now() + seconds)

    def stop(self, failure: Failure, *, tell_gcs: bool = True) -> None:
        self._tell_gcs &= tell_gcs
        if self.phase in ("SERVING", "DRAINING"):
            self.phase, self.failure = "STOPPING", failure
            self._until = self._node.now() + self._exit_seconds + _STOPPING_SECONDS

    def has_time_for_exits(self) -> bool:
        """While it is stopping: whether workers that are ending by themselves may still do so."""
        return self._node.now() < self._until - _STOPPING_SECONDS

    def step(self) -> None:
        node = self._node
        if self.phase == "DRAINING":
            node.retire_idle_workers()
            remaining = node.remaining()
            if node.hand_over_objects() and not remaining:
                self.stop(Failure("DRAINED", "the drain finished"))
            elif node.now() >= self._until:
                self._remaining = remaining
                self.stop(Failure("PREEMPTED", "the drain reached its deadline"))
        if self.phase == "STOPPING":
            done = node.stop_workers(self.failure)
            if self.failure.reason == "PREEMPTED" and self._tell_gcs:
                done &= node.hand_over_objects()
            if done or node.now() >= self._until:
                self.phase, self._until = "LEAVING", node.now() + _LEAVING_SECONDS
                if self._tell_gcs:
                    node.leave(self.failure, self._remaining, self._exit)
        if self.phase == "LEAVING" and (not self._tell_gcs or node.now() >= self._until):
            self._exit()

    def _exit(self) -> None:
        if self.phase != "GONE":
            self.phase = "GONE"
            self._node.exit(self.failure)
