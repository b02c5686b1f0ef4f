"""The tasks that this process owns, from `.remote()` to their one ending. Called with the session's lock held."""

import time
from functools import partial
from typing import TYPE_CHECKING, Any

from obsray.common import ids
from obsray.telemetry import context, tracing
from obsray.transport.messages.base import Failure, Wait
from obsray.transport.messages.calls import DYNAMIC, STREAMING, Adopted, Interrupt, Reply, Value, Yielded
from obsray.transport.messages.control import Flag
from obsray.worker import arguments, failures
from obsray.worker.generators import ObjectRefGenerator, Stream
from obsray.worker.refs import ObjectRef
from obsray.worker.task import Queue, Recipe, Task, makers_of
from obsray.worker.task_events import TaskEvents

if TYPE_CHECKING:
    from obsray.worker.links import Link
    from obsray.worker.session import Session

Ref = ObjectRef[Any]
CANCELLED = Failure("CANCELLED", "cancel was called")
_LONGEST_OOM_BACKOFF = 30.0


class Tasks:
    def __init__(self, session: "Session") -> None:
        self.live: dict[str, Task] = {}
        self.events = TaskEvents(session.journal)
        self._session = session
        self._next_id = session.task_ids.next
        self._resolve = session.references.resolve

    def submit(
        self, recipe: Recipe, queue: Queue, args: Any, kwargs: dict[str, Any], anchor: Ref | None = None
    ) -> Any:
        """Takes the lock itself. Returns what `.remote()` does."""
        session = self._session
        data, inputs, held = arguments.pack(session, args, kwargs) if args or kwargs else (b"", None, None)
        task_id, caller = self._next_id(), context.running.get() or context.on_main_thread
        task = Task(task_id, recipe, queue, data, tracing.outgoing(task_id, caller))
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
        with session.lock:
            if session.ended is not None:
                session.check_alive()
            self.begin(task)
        return result

    def begin(self, task: Task) -> None:
        """Start an attempt."""
        task.submitted = time.time_ns()
        self.live[task.task_id] = task
        if task.recipe.recorded:
            self.events.submitted(task)
        if task.inputs is None or all(
            ref._value is not None and ref._value.failure is None for _, ref in task.inputs
        ):
            task.queue.push(task)
            return
        task.waits_for_arguments = True
        task.queue.admit(task)
        if task.recipe.recorded and (makers := makers_of(task.inputs, pending_only=True)):
            self.events.waiting(task, Wait("DEPENDENCY", "waits for its arguments", {"arguments": makers}))
        self._session.references.when_all_ready(
            [ref for _, ref in task.inputs], partial(self._arguments_ready, task)
        )

    def finish(self, task: Task, reply: Reply, link: "Link") -> None:
        if task.done or reply.raised is not None or (task.cancelled and task.queue.actor_id is not None):
            self._finish_badly(task, reply, link)
            return
        del self.live[task.task_id]
        task.done = True
        span = self.events.finished(task, reply) if task.recipe.recorded else None
        returns, values = task.returns, reply.values
        if (
            len(returns) == 1
            and task.stream is None
            and task.lost is None
            and values[0].data
            and not reply.handoff
        ):
            returns[0]._link = span
            self._resolve(returns[0], values[0])
            return
        stream = task.stream
        if stream is not None:
            values = [stream.final_value(values)]
        for index, value in enumerate(values, 1):
            self._keep(task, index, returns[index - 1] if index <= len(returns) else None, value, span)
        self._adopted(link, reply.handoff)
        if stream is not None:
            stream.end(None)
        self._session.lineage.remember(task)

    def yielded(self, task: Task | None, item: Yielded, link: "Link") -> None:
        if task is None or task.done:
            self._discard(item.task_id, item.index, item.value)
        else:
            fresh = task.stream.next_ref(item.index) if task.stream is not None else None
            trace_id = task.trace.trace_id if task.trace else task.task_id
            span = (trace_id, ids.span_id(task.task_id, task.attempt)) if task.recipe.recorded else None
            self._keep(task, item.index, fresh, item.value, span)
            if fresh is not None and task.stream is not None:
                task.stream.add(fresh)
        self._adopted(link, item.handoff)

    def worker_lost(self, task: Task, failure: Failure) -> None:
        """The process that was running it has gone."""
        if task.cancelled:
            self.end_cancelled(task)
        elif failure.reason == "KILLED" or not self.retry(task, failure):
            self.fail(task, failure)

    def retry(
        self, task: Task, failure: Failure, reply: Reply | None = None, extra: dict[str, Any] | None = None
    ) -> bool:
        """False if no retry is left. Losing a node to a drain's deadline spends none."""
        if task.done or not (
            (failure.reason == "PREEMPTED" and task.recipe.retries != 0) or task.spend_retry()
        ):
            return False
        self._record_end(task, failure, reply, {**(extra or {}), "will_retry": True})
        task.attempt += 1
        task.link, task.ready, task.leased, task.sent = None, 0, None, 0
        if failure.reason == "OUT_OF_MEMORY" and task.queue.actor_id is None:
            delay = min(0.5 * 2 ** min(task.attempt, 8), _LONGEST_OOM_BACKOFF)
            self._session.loop.later(delay, lambda: None if task.done else self.begin(task))
        else:
            self.begin(task)
        return True

    def fail(self, task: Task, failure: Failure, error: BaseException | None = None) -> None:
        if not task.done:
            error = error or failures.task_error(task.recipe.label, task.task_id, task.attempt + 1, failure)
            outcome = self._record_end(
                task, failure, None, {"will_retry": False, "error_type": type(error).__name__}
            )
            self._end_with(task, failures.as_value(error, outcome))

    def end_cancelled(self, task: Task, reply: Reply | None = None) -> None:
        if not task.done:
            error = failures.task_error(task.recipe.label, task.task_id, 1, CANCELLED)
            self._end_with(task, failures.as_value(error, self._record_end(task, CANCELLED, reply, {})))

    def cancel(self, task_id: str, force: bool, recursive: bool) -> None:
        if (task := self.live.get(task_id)) is None:
            return
        task.cancelled = True
        if (link := task.link) is None:
            self.end_cancelled(task)
            return

        def answered(running: Flag | None) -> None:
            if running is not None and not running.value:
                link.connection.read_pending()
                self.end_cancelled(task)

        self._session.peer(link.address).ask(Interrupt(task_id, recursive), answered)
        if force and task.queue.actor_id is None:
            self._session.leases.kill_running(task, Failure("CANCELLED", "its task was cancelled with force"))

    def cancel_children(self, parent: str) -> None:
        for task in [task for task in self.live.values() if task.parent == parent]:
            self.cancel(task.task_id, False, True)

    def end_all(self, failure: Failure, value: Value) -> None:
        """The session is over. Every ending is written first, so that none shows as a failed dependency."""
        tasks = list(self.live.values())
        for task in tasks:
            task.done = True
            self._record_end(
                task, failure, None, {} if failure.reason == "JOB_ENDED" else {"will_retry": False}
            )
        self.live.clear()
        for task in tasks:
            self._settle(task, value)

    def describe(self, ref: Ref) -> str:
        """The short answer to why this is not ready, followed down to the root."""
        first = task = self.live.get(ids.maker_of(ref._id))
        if first is None or task is None:
            return f"object {ids.short(ref._id)} is not ready. {failures.see_why(ids.maker_of(ref._id))}"
        while task.waits_for_arguments:
            makers = makers_of(task.inputs or [], pending_only=True)
            if not makers or makers[0] not in self.live:
                break
            task = self.live[makers[0]]
        if task.waits_for_arguments:
            state = "waits for an argument that another process makes (DEPENDENCY)"
        elif (wait := task.queue.wait) is not None and (task.link is None or wait.reason == "ACTOR_BUSY"):
            state = f"is queued ({wait.reason}): {wait.message}"
        else:
            state = "is queued" if task.link is None else f"is with worker {ids.short(task.link.worker_id)}"
        through = (
            ""
            if task is first
            else f"waits for its arguments (DEPENDENCY), and so for {task.recipe.label}, which "
        )
        return f"{first.recipe.label} {through}{state}. {failures.see_why(first.task_id)}"

    def _unusual_returns(self, task: Task) -> Any:
        session, count = self._session, task.recipe.returns
        indexes = range(1, (1 if count in (STREAMING, DYNAMIC) else count) + 1)
        task.returns = [
            ObjectRef(ids.object_id(task.task_id, index), session.address, session) for index in indexes
        ]
        if count in (STREAMING, DYNAMIC):
            task.stream = Stream(session, task)
            return ObjectRefGenerator(task.stream) if count == STREAMING else task.returns[0]
        return list(task.returns) or None

    def _arguments_ready(self, task: Task) -> None:
        if task.done:
            return
        task.waits_for_arguments = False
        for _, ref in task.inputs or ():
            if (value := ref._value) is not None and (cause := value.failure) is not None:
                root = cause.message.removeprefix("an argument failed: ")
                failure = Failure("DEPENDENCY_FAILED", f"an argument failed: {root}", cause.caused_by)
                extra = {"will_retry": False, "dependency": ids.maker_of(ref._id), "object": ref._id}
                self._end_with(
                    task,
                    failures.passed_on(
                        task.recipe.label, value, self._record_end(task, failure, None, extra)
                    ),
                )
                return
        task.ready = time.time_ns()
        task.queue.push(task)

    def _finish_badly(self, task: Task, reply: Reply, link: "Link") -> None:
        for index, value in enumerate(reply.values, 1):
            self._discard(task.task_id, index, value)
        self._adopted(link, reply.handoff)
        raised = reply.raised
        failure = raised.value.failure if raised else None
        if task.done:
            return
        if raised is None or failure is None or failure.reason == "CANCELLED" or task.cancelled:
            self.end_cancelled(task, reply)
            return
        extra: dict[str, Any] = {"error_type": raised.error_type, "traceback": raised.traceback}
        if raised.missing is not None:
            extra |= {"object": raised.missing, "dependency": ids.maker_of(raised.missing)}
        if not (raised.retry and self.retry(task, failure, reply, extra)):
            outcome = self._record_end(task, failure, reply, {**extra, "will_retry": False})
            self._end_with(task, Value(raised.value.data, failure=outcome))

    def _record_end(
        self, task: Task, failure: Failure, reply: Reply | None, extra: dict[str, Any]
    ) -> Failure:
        """Returns the same failure, as the cause of whatever follows from it."""
        event_id = self.events.ended(task, failure, reply, extra) if task.recipe.recorded else None
        return Failure(failure.reason, failure.message, event_id or failure.caused_by)

    def _end_with(self, task: Task, error: Value) -> None:
        del self.live[task.task_id]
        task.done = True
        self._settle(task, error)
        if task.link is None:
            task.queue.withdraw(task)

    def _settle(self, task: Task, error: Value) -> None:
        stream, refs = task.stream, (*task.returns, *(task.lost or ()))
        task.returns, task.lost, task.inputs, task.held, task.anchor, task.stream = (
            [],
            None,
            None,
            None,
            None,
            None,
        )
        for ref in refs:
            if ref._value is None:
                self._resolve(ref, error)
        if stream is not None:
            stream.end(error)

    def _keep(
        self, task: Task, index: int, ref: Ref | None, value: Value, span: tuple[str, str] | None
    ) -> None:
        """Take one result. When a task runs again, some of its results are wanted and some are not."""
        session = self._session
        ref = ref or session.references.known.get(ids.object_id(task.task_id, index))
        if ref is None:
            self._discard(task.task_id, index, value)
            return
        if value.node is not None:
            session.references.known[ref._id] = ref
            session.store.keep_while_referenced(ref, value.node)
            ref._maker = task
        if value.refs:
            ref._inner = [*(ref._inner or ()), *(session.references.adopt_inner(value) or ())]
        if ref._value is None:
            ref._link = span
            if task.lost is not None:
                session.lineage.rebuilt(ref)
            self._resolve(ref, value)

    def _discard(self, task_id: str, index: int, value: Value) -> None:
        object_id = ids.object_id(task_id, index)
        if value.node is not None and object_id not in self._session.references.known:
            self._session.store.free([(object_id, value.node)])

    def _adopted(self, link: "Link", handoff: int) -> None:
        if handoff:
            self._session.references.after_borrows(
                lambda: self._session.peer(link.address).post(Adopted(handoff))
            )
