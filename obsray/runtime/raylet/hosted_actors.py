"""Actors on this node, from the GCS's request to start one until its process has gone."""

from collections.abc import Callable

from obsray.base import settings
from obsray.base.tables import Recent
from obsray.runtime.raylet.cluster_task_manager import ClusterTaskManager
from obsray.runtime.raylet.leases import Lease, Request, Worker
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.wire.messages import cluster
from obsray.wire.messages.base import Failure, Message, NodeView, Wait
from obsray.wire.messages.leases import ActorEnding, BecomeActor, ExitActor

_PLACEMENTS_KEPT = 20_000


class ActorRequest(Request):
    """The GCS's request to start an actor here, whose outcome is reported to the GCS."""

    def __init__(
        self, start: cluster.StartActor, tell_gcs: Callable[[Message], object], on_end: Callable[[], object]
    ) -> None:
        spec = start.spec
        super().__init__(spec.actor_id, spec.demand, spec.name or spec.class_name, spec.job, spec.runtime_env)
        self.actor_id = spec.actor_id
        self.retriable = spec.max_restarts != 0
        self.trace = spec.trace
        self.placement = start.placement
        self._ended = False
        self._id = (spec.actor_id, start.placement)
        self._become = BecomeActor(spec, start.incarnation, start.attempt)
        self._tell_gcs = tell_gcs
        self._on_end = on_end

    def waiting(self, wait: Wait) -> None:
        self._tell_gcs(cluster.ActorWaiting(*self._id, wait))

    def spilled(self, node: NodeView) -> None:
        self._end(cluster.ActorDeclined(*self._id))

    def invited(self, node: NodeView) -> None:
        self._end(cluster.ActorDeclined(*self._id, node.node_id))

    def failed(self, failure: Failure) -> None:
        if failure.reason in ("PREEMPTED", "DRAINED", "SHUTDOWN"):
            self._end(cluster.ActorDeclined(*self._id))
        else:
            self._end(cluster.ActorStopped(*self._id, failure, restartable=False))

    def granted(self, lease: Lease, worker: Worker) -> None:
        if self.told is not None:
            self.tell(Wait("WORKER_STARTING", "its constructor is running"))
        worker.send(self._become)

    def ready(self, worker: Worker) -> None:
        self._tell_gcs(cluster.ActorStarted(*self._id, worker.address, worker.pid))

    def ends(self, ending: ActorEnding) -> None:
        """Its callers are told now. Its process may take a while yet."""
        if self.lease is not None:
            self.lease.leaving = True
        self._end(cluster.ActorStopped(*self._id, ending.failure, False, ending.init_error, ending.traceback))

    def lost(self, lease: Lease, started: int, failure: Failure) -> None:
        self._end(cluster.ActorStopped(*self._id, failure))

    def _end(self, news: cluster.ActorNews) -> None:
        if not self._ended:
            self._ended = True
            self._on_end()
            self._tell_gcs(news)


class HostedActors:
    """The actors that run or wait on this node. It ignores stale and repeated messages.

    Only the raylet's loop touches it.
    """

    def __init__(
        self, queue: ClusterTaskManager, local: LocalTaskManager, tell_gcs: Callable[[Message], object]
    ) -> None:
        self.requests: dict[tuple[str, int], ActorRequest] = {}
        self._queue = queue
        self._local = local
        self._tell_gcs = tell_gcs
        self._seen: Recent[str, int] = Recent(_PLACEMENTS_KEPT)

    def start(self, message: cluster.StartActor) -> None:
        key = (message.spec.actor_id, message.placement)
        last = self._seen.get(key[0], 0)
        if self._first_sight(*key):
            # The word to stop its earlier process may have been lost, and the GCS is told of only the latest.
            self.stop(cluster.StopActor(key[0], last, Failure("KILLED", "the actor was started anew")))
            request = self.requests[key] = ActorRequest(
                message, self._tell_gcs, lambda: self.requests.pop(key, None)
            )
            self._queue.add(request)

    def stop(self, message: cluster.StopActor) -> None:
        self._first_sight(message.actor_id, message.placement)
        request = self.requests.pop((message.actor_id, message.placement), None)
        if request is None:
            return
        if (lease := request.lease) is None:
            self._queue.withdraw(request)
        elif message.graceful and lease.worker is not None:
            lease.worker.send(ExitActor())
            self._local.terminate(lease, message.failure, settings.EXIT_DEADLINE.get())
        else:
            self._local.terminate(lease, message.failure)

    def _first_sight(self, actor_id: str, placement: int) -> bool:
        if self._seen.get(actor_id, 0) >= placement:
            return False
        self._seen.put(actor_id, placement)
        return True
