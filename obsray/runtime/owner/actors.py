"""The actors that this process has created or calls."""

from functools import partial
from typing import TYPE_CHECKING

from obsray.runtime.owner.actor_queue import ActorQueue
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Inputs
from obsray.wire.messages import control
from obsray.wire.messages.base import Failure, Message, Refused
from obsray.wire.messages.calls import Arguments
from obsray.wire.requests import OnAnswer, ignore

if TYPE_CHECKING:
    from obsray.runtime.owner.state import OwnerState


class Actors:
    """A queue for each actor that is not known to be dead. Any thread may call `queue_of`."""

    def __init__(self, owner: "OwnerState") -> None:
        self._owner, self._peers, self._references = owner, owner.peers, owner.references
        self._queues: dict[str, ActorQueue] = {}

    @property
    def owns_any(self) -> bool:
        return any(queue.owned for queue in self._queues.copy().values())

    def queue_of(self, actor_id: str, label: str, ordered: bool, concurrency: int) -> ActorQueue:
        return self._queues.get(actor_id) or self._queues.setdefault(
            actor_id, ActorQueue(self._owner, actor_id, label, ordered, concurrency)
        )

    def create(
        self,
        queue: ActorQueue,
        spec: control.ActorSpec,
        arguments: tuple[bytes, Inputs] | None,
        held: list[Ref],
        on_answer: OnAnswer = ignore,
    ) -> None:
        """Without `arguments`, the actor waits for `provide`."""

        def registered(answer: Message | None) -> None:
            if isinstance(answer, Refused):
                queue.learn(control.ActorStatus(0, "DEAD", failure=Failure("UNSCHEDULABLE", answer.why)))
            on_answer(answer)

        queue.held = held
        queue.restartable, queue.owned = spec.max_restarts != 0, not spec.detached
        if arguments is not None and all(ref._value and not ref._value.failure for _, ref in arguments[1]):
            spec.arguments = Arguments(arguments[0], self._references.wire(arguments[1]) or None)
        self._peers.ask_gcs(control.RegisterActor(spec), registered)
        queue.watch()
        if arguments is not None and spec.arguments is None:
            self._references.when_all_ready(
                [ref for _, ref in arguments[1]], partial(self.provide, spec.actor_id, *arguments)
            )

    def provide(self, actor_id: str, data: bytes, inputs: Inputs, on_answer: OnAnswer = ignore) -> None:
        """Its constructor's arguments are ready, or one has failed."""
        for _, ref in inputs:
            if ref._value is not None and (cause := ref._value.failure) is not None:
                why = f"an argument of its constructor failed: {cause.message}"
                failure = Failure("DEPENDENCY_FAILED", why, cause.caused_by)
                self.kill(control.KillActor(actor_id, failure, init_error=ref._value.data), on_answer)
                return
        arguments = Arguments(data, self._references.wire(inputs) or None)
        self._peers.ask_gcs(control.ProvideArguments(actor_id, arguments), on_answer)

    def kill(self, request: control.KillActor, on_answer: OnAnswer = ignore) -> None:
        def answered(status: Message | None) -> None:
            if isinstance(status, control.ActorStatus) and (queue := self._queues.get(request.actor_id)):
                queue.learn(status)
            on_answer(status)

        self._peers.ask_gcs(request, answered)

    def forget(self, actor_id: str) -> None:
        self._queues.pop(actor_id, None)
