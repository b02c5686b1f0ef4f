"""A proxy's side of tasks, actors and placement groups: its driver's messages become commands to the owner."""

from collections.abc import Callable
from typing import Any

from obsray.base import ids
from obsray.runtime.environments import spec
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.streams import Stream
from obsray.runtime.owner.task import SUBMITTED, Function, Inputs, Recipe, Task
from obsray.runtime.remote.link import Link
from obsray.runtime.remote.proxy_objects import ProxyObjects
from obsray.runtime.session.session import Session
from obsray.runtime.session.submitting import gather, return_ids
from obsray.wire import messages
from obsray.wire.messages import control, remote
from obsray.wire.messages.calls import DYNAMIC, STREAMING, Value, decode_callee
from obsray.wire.requests import Respond

_RECIPES_KEPT = 1000


class _Forwarded(Stream):
    """Passes each item on as it comes. With back-pressure, it also keeps the item until the driver has taken it."""

    def __init__(
        self, session: Session, task: Task, objects: ProxyObjects, on_end: Callable[[str], None]
    ) -> None:
        super().__init__(session, session.owner.peers, session.references, task)
        self._objects, self._on_end = objects, on_end

    def add(self, ref: Ref) -> None:
        if not self._abandoned:
            self._objects.announce(ref, item=True)
        if self._paced:
            super().add(ref)

    def end(self, error: Value | None, inner: list[Ref] | None = None) -> None:
        super().end(error, inner)
        self.items.clear()
        self._on_end(ids.maker_of(self.completed._id))


class ProxyWork:
    """The functions, queues and generators that the driver can name. It belongs to the proxy's I/O thread."""

    def __init__(self, session: Session, link: Link, objects: ProxyObjects) -> None:
        self._session, self._link, self._objects = session, link, objects
        self._owner, self._work, self._held = session.owner, session.work, objects.held
        self._numbered: dict[int, Any] = {0: None}
        self._recipes: dict[tuple[bytes, int, int], Recipe] = {}
        self._streams: dict[str, Stream] = {}
        link.handlers |= {
            remote.NewFunction: self._new_function,
            remote.NewTaskQueue: self._new_task_queue,
            remote.NewActorQueue: self._new_actor_queue,
            remote.Forget: self._forget,
            remote.Submit: self._submit,
            remote.Taken: self._taken,
            remote.NewAnchor: self._new_anchor,
            remote.WhenPlaced: self._when_placed,
            remote.GroupRemoved: lambda message: self._owner.leasing.groups.removed(message.group_id),
            remote.ReturnIdle: lambda _: self._owner.leasing.return_idle(),
        }
        link.servers |= {
            remote.CreateActor: self._create_actor,
            remote.GiveArguments: self._give_arguments,
            control.KillActor: self._owner.actors.kill,
            remote.CountCalls: self._count_calls,
            remote.CancelTask: self._cancel,
            remote.Describe: self._describe,
            remote.AskPeer: lambda ask, answer: self._work.ask_peer(
                ask.address, messages.decode(ask.body), answer
            ),
        }

    def _new_function(self, message: remote.NewFunction) -> None:
        refs = [self._held[each] for each in message.refs]
        self._numbered[message.number] = self._work.function(message.function_id, message.code, refs)

    def _new_task_queue(self, message: remote.NewTaskQueue) -> None:
        self._numbered[message.number] = self._work.task_queue(
            message.demand, message.env, spec.digest(message.env)
        )

    def _new_actor_queue(self, message: remote.NewActorQueue) -> None:
        self._numbered[message.number] = self._work.actor_queue(
            message.actor_id, message.label, message.ordered, message.concurrency
        )

    def _forget(self, message: remote.Forget) -> None:
        if isinstance(self._numbered.pop(message.number), Function):
            self._recipes.clear()

    def _inputs(self, places: remote.Places) -> Inputs:
        return [(position, self._held[object_id]) for position, object_id in places]

    def _submit(self, message: remote.Submit) -> None:
        session, tasks = self._session, self._owner.tasks
        if (recipe := self._recipes.get(key := (message.callee, message.retries, message.function))) is None:
            if len(self._recipes) >= _RECIPES_KEPT:
                self._recipes.clear()
            recipe = Recipe(decode_callee(message.callee), message.retries, self._numbered[message.function])
            self._recipes[key] = recipe
        task = Task(message.task_id, recipe, self._numbered[message.queue], message.data, message.trace)
        if message.anchor:
            task.anchor = self._held[message.anchor]
        if message.inputs:
            task.inputs = self._inputs(message.inputs)
        if message.held:
            task.held = [self._held[each] for each in message.held]
        for object_id in return_ids(task.task_id, recipe.returns):
            task.returns.append(ref := session.new_ref(object_id, session.address))
            self._objects.watch(ref)
        if recipe.returns == STREAMING:
            task.stream = self._streams[task.task_id] = _Forwarded(
                session, task, self._objects, self._stream_ended
            )
        elif recipe.returns == DYNAMIC:
            task.stream = Stream(session, self._owner.peers, session.references, task, gather)
        tasks.move(task, SUBMITTED)
        tasks.admit(task)

    def _stream_ended(self, task_id: str) -> None:
        if self._streams.pop(task_id, None) is not None and self._session.ended is None:
            self._link.send(remote.StreamEnded(task_id))

    def _taken(self, message: remote.Taken) -> None:
        if (stream := self._streams.get(message.task_id)) is not None:
            (stream.abandon if message.abandoned else stream.take)()

    def _new_anchor(self, message: remote.NewAnchor) -> None:
        anchor = self._objects.hold(self._session.new_ref(message.object_id, self._session.address))
        anchor._value = message.value
        self._work.tie(anchor, message.ending)

    def _when_placed(self, message: remote.WhenPlaced) -> None:
        ref = self._session.new_ref(message.object_id, self._session.address)
        self._work.when_placed(ref, message.group_id, message.value)
        self._objects.watch(ref)

    def _create_actor(self, request: remote.CreateActor, answer: Respond) -> None:
        arguments = None if request.data is None else (request.data, self._inputs(request.inputs))
        held = [self._held[each] for each in request.held]
        self._owner.actors.create(self._numbered[request.queue], request.spec, arguments, held, answer)

    def _give_arguments(self, request: remote.GiveArguments, answer: Respond) -> None:
        self._owner.actors.provide(request.actor_id, request.data, self._inputs(request.inputs), answer)

    def _count_calls(self, request: remote.CountCalls, answer: Respond) -> None:
        answer(remote.Count(self._numbered[request.queue].outstanding()))

    def _cancel(self, message: remote.CancelTask, answer: Respond) -> None:
        request = message.request
        allowed = not (request.force and self._owner.tasks.is_call_of_an_actor(request.task_id))
        if allowed:
            self._owner.cancel(request, message.owner)
        answer(control.Flag(allowed))

    def _describe(self, request: remote.Describe, answer: Respond) -> None:
        ref = self._objects.find(request.object_id)
        answer(control.Blob(None if ref is None else self._owner.describe(ref).encode(errors="replace")))
