"""`.remote()` on the caller's thread: pack the arguments, make the task, and hand it to the owner."""

from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from obsray.base import ids
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.streams import Stream
from obsray.runtime.owner.task import SUBMITTED, Queue, Recipe, Task
from obsray.runtime.session import arguments, serialization
from obsray.runtime.session.direct_calls import DirectCall
from obsray.runtime.session.generators import DynamicObjectRefGenerator, ObjectRefGenerator
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.trays import Trays
from obsray.telemetry import context, tracing
from obsray.wire.messages.calls import DYNAMIC, STREAMING, Value

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session


class Submit(Protocol):
    def __call__(
        self, recipe: Recipe, queue: Queue, args: Any, kwargs: dict[str, Any], anchor: Ref | None = None
    ) -> Any: ...


class Submitter:
    """Holds what every submission needs, looked up once. Any thread may use it."""

    def __init__(self, session: "Session") -> None:
        self._session, self._loop, self._tasks = session, session.loop, session.owner.tasks
        self._next_id, self._admit_unsent = session.task_ids.next, self._tasks.admit
        assert session.direct_calls is not None
        self._trays, self._take_over = Trays(session), session.direct_calls.take_over

    def submit(
        self, recipe: Recipe, queue: Queue, args: Any, kwargs: dict[str, Any], anchor: Ref | None = None
    ) -> Any:
        """Returns what `.remote()` does."""
        session, loop, tasks = self._session, self._loop, self._tasks
        data, inputs, held = arguments.pickled(session, args, kwargs) if args or kwargs else (b"", None, None)
        task_id, caller = self._next_id(), context.running.get() or context.on_main_thread
        trace, tray = tracing.outgoing(task_id, caller, recipe.label), None
        if isinstance(data, bytes):
            task = Task(task_id, recipe, queue, data, trace)
        else:
            task = Task(task_id, recipe, queue, b"", trace)
            if inputs or (tray := self._trays.lay(task, data)) is None:
                inputs = arguments.stored(session, data, inputs)
        if inputs or held:
            task.inputs, task.held = inputs, held
        if anchor is not None:
            task.anchor = anchor
        if caller is not None:
            task.parent, task.depth = caller.task_id, getattr(caller, "depth", 0) + 1
        if recipe.returns == 1:
            result: Any = ObjectRef(task_id + "00000001", session.address, session)
            task.returns.append(result)
        else:
            result = self._unusual_returns(task)
        if session.ended is not None:
            session.check_alive()
        try:
            tasks.move(task, SUBMITTED)
            turn = loop.turn
            if tray is not None:
                self._send_on_tray(task, *tray)
            elif loop.inbox or inputs or (idle := queue.idle_link(task)) is None:
                loop.inbox.append((self._admit_unsent, (task,)))
                if not loop.awake:
                    loop.post(int)
            else:
                call = DirectCall(task, idle[0], task.first_call(idle[1]))
                loop.post_and_write((self._admit, (call,)), call, turn)
        except BaseException:
            loop.post(tasks.disown, task)
            raise
        return result

    def _admit(self, call: DirectCall) -> None:
        if not self._take_over(call):
            self._tasks.admit(call.task)

    def _send_on_tray(self, task: Task, address: str, pointer: bytes) -> None:
        turn = self._loop.turn
        if (call := self._call_on_tray(task, address, pointer)) is None:
            self._loop.post(self._admit_on_tray, None, task, address, pointer)
        else:
            self._loop.post_and_write((self._admit_on_tray, (call, task, address, pointer)), call, turn)

    def _call_on_tray(self, task: Task, address: str, pointer: bytes) -> DirectCall | None:
        if (idle := task.queue.idle_link(task)) is None or idle[0].address != address:
            return None
        return DirectCall(task, idle[0], replace(task.first_call(idle[1]), data=pointer))

    def _admit_on_tray(self, call: DirectCall | None, task: Task, address: str, pointer: bytes) -> None:
        if call is not None and self._take_over(call):
            return
        if self._session.ended is None and (call := self._call_on_tray(task, address, pointer)) is not None:
            call.connection.send_frame(call.data)
            self._tasks.admit_sent(task)
        else:
            self._tasks.admit(task)

    def _unusual_returns(self, task: Task) -> Any:
        session, count = self._session, task.recipe.returns
        task.returns = [session.new_ref(each, session.address) for each in return_ids(task.task_id, count)]
        if count not in (STREAMING, DYNAMIC):
            return list(task.returns) or None
        owner = session.owner
        task.stream = Stream(
            session, owner.peers, owner.references, task, gather if count == DYNAMIC else None
        )
        return ObjectRefGenerator(session, task.stream) if count == STREAMING else task.returns[0]


def return_ids(task_id: str, count: int) -> list[str]:
    if count in (1, STREAMING, DYNAMIC):
        return [task_id + "00000001"]
    return [ids.object_id(task_id, index) for index in range(1, count + 1)]


def gather(items: list[Any]) -> Value:
    packed = serialization.pack(DynamicObjectRefGenerator(items))
    return Value(packed.joined(), packed.inner())
