"""What the API asks of the owner, apart from submitting calls and reading values.

A remote driver's owner is another process, so the API goes through this class, which has a remote form too.
"""

from typing import TYPE_CHECKING, Any

from obsray.base import exceptions, ids
from obsray.runtime.owner import failures
from obsray.runtime.owner.actor_queue import ActorQueue
from obsray.runtime.owner.refs import Finalizer, Ref
from obsray.runtime.owner.task import Function, Inputs, Queue
from obsray.wire.messages import control
from obsray.wire.messages.base import Demand, Failure, Message
from obsray.wire.messages.calls import Cancel, Value
from obsray.wire.requests import OnAnswer, ignore

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session


class Work:
    """Any thread may call the methods down to `when_placed`. The rest are for `Session.post` and `Session.request`."""

    def __init__(self, session: "Session") -> None:
        self._session = session

    def function(self, function_id: str, code: bytes, refs: list[Ref]) -> Function:
        return self._session.owner.leasing.new_function(function_id, code, refs)

    def task_queue(self, demand: Demand, env: dict[str, Any], env_digest: str) -> Queue:
        return self._session.owner.leasing.queue_for(demand, env, env_digest)

    def actor_queue(self, actor_id: str, label: str, ordered: bool, concurrency: int) -> ActorQueue:
        return self._session.owner.actors.queue_of(actor_id, label, ordered, concurrency)

    def pending_calls(self, queue: ActorQueue) -> int:
        return self._session.call(queue.outstanding)

    def cancel(self, request: Cancel, owner: str) -> bool:
        """False if it has `force` and is for an actor's call. Otherwise a task that had not been sent never will be."""
        session = self._session
        if request.force and session.call(session.owner.tasks.is_call_of_an_actor, request.task_id):
            return False
        session.post(session.owner.cancel, request, owner)
        if not session.loop.in_step:
            session.call(int)
        return True

    def describe(self, ref: Ref) -> str:
        """Why it is not ready."""
        return self._session.call(self._session.owner.describe, ref)

    def tie(self, anchor: Ref, ending: control.KillActor) -> None:
        """End an actor once no process has this new reference any more."""
        anchor._finalizer = Finalizer(self._session, self._session.owner.actors.kill, ending)

    def when_placed(self, ref: Ref, group_id: str, placed: Value) -> None:
        """Give a new reference this value once the placement group is placed, or an error if it is removed first."""
        owner = self._session.owner

        def settled(status: control.GroupStatus) -> None:
            value = placed
            if status.state == "REMOVED":
                failure = Failure("KILLED", f"placement group {ids.short(group_id)} was removed")
                value = failures.as_value(exceptions.TaskPlacementGroupRemoved(failure.message), failure)
            owner.references.resolve(ref, value)

        owner.references.known.add(ref._id, ref)
        self._session.post(owner.leasing.groups.when, group_id, ("CREATED", "REMOVED"), settled)

    def create_actor(
        self,
        queue: ActorQueue,
        spec: control.ActorSpec,
        arguments: tuple[bytes, Inputs] | None,
        held: list[Ref],
        on_answer: OnAnswer = ignore,
    ) -> None:
        self._session.owner.actors.create(queue, spec, arguments, held, on_answer)

    def provide_arguments(self, actor_id: str, data: bytes, inputs: Inputs, on_answer: OnAnswer) -> None:
        self._session.owner.actors.provide(actor_id, data, inputs, on_answer)

    def kill_actor(self, request: control.KillActor, on_answer: OnAnswer = ignore) -> None:
        self._session.owner.actors.kill(request, on_answer)

    def group_removed(self, group_id: str) -> None:
        self._session.owner.leasing.groups.removed(group_id)

    def return_idle(self) -> None:
        self._session.owner.leasing.return_idle()

    def ask_peer(self, address: str, request: Message, on_answer: OnAnswer) -> None:
        self._session.owner.peers.to(address).ask(request, on_answer)
