"""A remote driver's tasks, actors and placement groups: each becomes a message to its proxy."""

import itertools
from typing import TYPE_CHECKING, Any, cast

import msgspec

from obsray.base import ids
from obsray.runtime.owner import failures
from obsray.runtime.owner.actor_queue import ActorQueue
from obsray.runtime.owner.refs import Finalizer, Ref, WeakTable
from obsray.runtime.owner.task import Function, Inputs, Queue, Recipe, Task
from obsray.runtime.remote.references import RemoteStream
from obsray.runtime.session import arguments
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.generators import ObjectRefGenerator
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.submitting import return_ids
from obsray.runtime.session.work import Work
from obsray.telemetry import context, tracing
from obsray.wire import messages
from obsray.wire.connection import DirectWrite
from obsray.wire.messages import control, remote
from obsray.wire.messages.base import Demand, Message
from obsray.wire.messages.calls import STREAMING, Cancel, Value
from obsray.wire.requests import OnAnswer, ignore

if TYPE_CHECKING:
    from obsray.runtime.remote.session import RemoteSession

_DESCRIBE_SECONDS = 1.0


class _Numbered:
    """Stands for a function or a queue that the proxy keeps until this is dropped."""

    def __init__(self, session: "RemoteSession", number: int) -> None:
        self.number = number
        self.forget: Finalizer | None = None
        self._session = session

    def define(self, message: Message) -> None:
        self._session.link.send(message)
        self.forget = Finalizer(self._session, self._session.link.send, remote.Forget(self.number))


class _RemoteFunction(Function):
    kept: _Numbered


class RemoteWork(Work):
    """Nothing here waits for the proxy, unless the caller needs its answer."""

    def __init__(self, session: "RemoteSession") -> None:
        super().__init__(session)
        self._remote, self._link, self._references = session, session.link, session.references
        self._numbers = itertools.count(1)
        self._queues: WeakTable[_Numbered] = WeakTable()

    def submit(
        self, recipe: Recipe, queue: Queue, args: Any, kwargs: dict[str, Any], anchor: Ref | None = None
    ) -> Any:
        session, loop = self._remote, self._remote.loop
        data, inputs, held = arguments.pack(session, args, kwargs) if args or kwargs else (b"", None, None)
        task_id, function = session.task_ids.next(), cast("_RemoteFunction | None", recipe.function)
        message = remote.Submit(
            task_id, recipe.encoded, recipe.retries, function.kept.number if function else 0,
            cast("_Numbered", queue).number, data, tracing.outgoing(task_id, context.current(), recipe.label),
            anchor._id if anchor else None,
        )  # fmt: skip
        returns: list[Ref] = [
            ObjectRef(each, session.address, session) for each in return_ids(task_id, recipe.returns)
        ]
        result: Any = returns[0] if len(returns) == 1 else list(returns) or None
        stream = None
        if recipe.returns == STREAMING:
            task = Task(task_id, recipe, queue, b"", None)
            task.returns = returns
            result = ObjectRefGenerator(session, stream := RemoteStream(session, task))
        if session.ended is not None:
            session.check_alive()
        # The command keeps the function and the queue, so that they are not forgotten before it has run.
        command = (message, returns, stream, inputs, held, anchor, (function, queue))
        turn = loop.turn
        plain = not (loop.inbox or inputs or held or (anchor and anchor._finalizer is None))
        if plain and (write := self._link.direct_write(message)) is not None:
            loop.post_and_write((self._admit, (write, *command)), write, turn)
        else:
            loop.post(self._admit, None, *command)
        return result

    def function(self, function_id: str, code: bytes, refs: list[Ref]) -> Function:
        function = _RemoteFunction(function_id, b"", refs)
        function.kept = kept = _Numbered(self._remote, next(self._numbers))
        self._remote.post(
            lambda: kept.define(
                remote.NewFunction(kept.number, function_id, code, self._references.share_all(refs))
            )
        )
        return function

    def task_queue(self, demand: Demand, env: dict[str, Any], env_digest: str) -> Queue:
        key = (msgspec.msgpack.encode(demand), env_digest)
        return cast("Queue", self._queue(key, remote.NewTaskQueue, demand, env))

    def actor_queue(self, actor_id: str, label: str, ordered: bool, concurrency: int) -> ActorQueue:
        return cast(
            "ActorQueue", self._queue(actor_id, remote.NewActorQueue, actor_id, label, ordered, concurrency)
        )

    def pending_calls(self, queue: ActorQueue) -> int:
        return int(self._ask(remote.CountCalls(cast("_Numbered", queue).number)).count)

    def cancel(self, request: Cancel, owner: str) -> bool:
        if self._remote.loop.in_step:
            self._remote.post(self._link.ask, remote.CancelTask(request, owner))
            return True
        return bool(self._ask(remote.CancelTask(request, owner)).value)

    def describe(self, ref: Ref) -> str:
        session, answered = self._remote, Signal()
        if self._link.is_up:
            session.post(self._link.ask, remote.Describe(ref._id), answered.set)
            if session.blocking.wait(answered, _DESCRIBE_SECONDS) and answered.result.value:
                return str(answered.result.value.decode())
        if not self._link.is_up:
            return f"the connection to {session.remote_address} is down, and is being resumed"
        return f"object {ids.short(ref._id)} has not arrived. {failures.see_why(ids.maker_of(ref._id))}"

    def tie(self, anchor: Ref, ending: control.KillActor) -> None:
        def send() -> None:
            assert anchor._value is not None
            self._references.mark_held(anchor)
            self._link.send(remote.NewAnchor(anchor._id, anchor._value, ending))

        self._remote.post(send)

    def when_placed(self, ref: Ref, group_id: str, placed: Value) -> None:
        def send() -> None:
            self._references.awaited[ref._id] = ref
            self._link.send(remote.WhenPlaced(ref._id, group_id, placed))

        self._remote.post(send)

    def create_actor(
        self,
        queue: ActorQueue,
        spec: control.ActorSpec,
        arguments: tuple[bytes, Inputs] | None,
        held: list[Ref],
        on_answer: OnAnswer = ignore,
    ) -> None:
        data, inputs = arguments or (None, [])
        places, kept = self._references.share_inputs(inputs), self._references.share_all(held)
        self._link.ask(
            remote.CreateActor(cast("_Numbered", queue).number, spec, data, places, kept), on_answer
        )

    def provide_arguments(self, actor_id: str, data: bytes, inputs: Inputs, on_answer: OnAnswer) -> None:
        self._link.ask(remote.GiveArguments(actor_id, data, self._references.share_inputs(inputs)), on_answer)

    def kill_actor(self, request: control.KillActor, on_answer: OnAnswer = ignore) -> None:
        self._link.ask(request, on_answer)

    def group_removed(self, group_id: str) -> None:
        self._link.send(remote.GroupRemoved(group_id))

    def return_idle(self) -> None:
        self._link.send(remote.ReturnIdle())

    def ask_peer(self, address: str, request: Message, on_answer: OnAnswer) -> None:
        self._link.ask(remote.AskPeer(address, messages.raw(request)), on_answer)

    def _ask(self, request: Message) -> Any:
        return self._remote.request(self._link.ask, request)

    def _queue(self, key: Any, kind: type[Message], *fields: Any) -> _Numbered:
        if (queue := self._queues.get(key)) is None:
            queue = _Numbered(self._remote, next(self._numbers))
            self._remote.post(queue.define, kind(queue.number, *fields))
            queue = self._queues.add(key, queue)
        return queue

    def _admit(
        self,
        write: DirectWrite | None,
        message: remote.Submit,
        returns: list[Ref],
        stream: RemoteStream | None,
        inputs: Inputs | None,
        held: list[Ref] | None,
        anchor: Ref | None,
        kept: object,
    ) -> None:
        references = self._references
        for ref in returns:
            references.awaited[ref._id] = ref
        if stream is not None:
            references.streams[message.task_id] = stream
        if write is not None and write.stop():
            self._link.stream.keep(write.data)
        elif self._remote.last_value is not None:
            references.fail_pending(self._remote.last_value)
        else:
            if anchor is not None:
                references.share(anchor)
            if inputs:
                message.inputs = references.share_inputs(inputs)
            if held:
                message.held = references.share_all(held)
            self._link.send(message)
