"""The tasks that this process owns, from `.remote()` to their one ending."""

from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from obsray.base import exceptions, formatting, ids
from obsray.base.backoff import Backoff
from obsray.runtime.owner import failures
from obsray.runtime.owner.lineage import Lineage
from obsray.runtime.owner.results import Span
from obsray.runtime.owner.streams import EVERYTHING
from obsray.runtime.owner.task import (
    CANCELLED,
    CANCELLING,
    FAILED,
    FINISHED,
    NEXT,
    QUEUED,
    RETRYING,
    SENT,
    SUBMITTED,
    WAITING,
    Task,
    TaskState,
)
from obsray.telemetry.records import EventRecord
from obsray.wire.messages.base import Failure, Message
from obsray.wire.messages.calls import Adopted, Call, Consumed, Interrupt, Raised, Reply, Value, Yielded
from obsray.wire.messages.control import Flag

if TYPE_CHECKING:
    from obsray.runtime.owner.links import Link
    from obsray.runtime.owner.state import OwnerState

_CANCEL = Failure("CANCELLED", "cancel was called")
_AFTER_OUT_OF_MEMORY = Backoff(1.0, 30.0)


class IllegalTransition(Exception):
    pass


class Tasks:
    """Moves each task from state to state, and settles its results when it ends."""

    def __init__(self, owner: "OwnerState", lineage_limit: int) -> None:
        self.live: dict[str, Task] = {}
        self._effects, self._peers, self._events = owner.effects, owner.peers, owner.events
        self._references, self._results = owner.references, owner.results
        self._lineage = Lineage(owner, lineage_limit, self._run_again)
        self._now = owner.effects.wall_ns
        self._ending: tuple[Failure, Value] | None = None

    def move(
        self,
        task: Task,
        state: TaskState,
        reply: Reply | None = None,
        failure: Failure | None = None,
        details: dict[str, Any] | None = None,
    ) -> Failure | None:
        """The only way that an admitted task's state changes. Returns `failure`, as the cause of what follows from it.

        It touches nothing but the task and the journal, so the thread that made a task may make its first move.
        """
        if state not in NEXT[task.state]:
            raise IllegalTransition(f"task {task.task_id} cannot go from {task.state.name} to {state.name}")
        task.state = state
        if state is SENT or state is QUEUED:
            return None
        if state is SUBMITTED:
            task.submitted = self._now()
        if not task.recipe.recorded:
            return failure
        if state is SUBMITTED:
            self._events.submitted(task)
        elif state is FINISHED:
            self._events.finished(task, reply)
        elif state is WAITING:
            self._events.waits_for_arguments(task, self._peers.address)
        elif failure is not None:
            name, extra = "task.cancelled", details or {}
            if state is not CANCELLED:
                name, extra = "task.failed", {**extra, "will_retry": state is RETRYING}
            elif failure.cancelled_by is not None:
                extra = {**extra, "cancelled_by": failure.cancelled_by}
            event_id = self._events.ended(name, task, failure, reply, extra)
            return Failure(failure.reason, failure.message, event_id or failure.caused_by)
        return failure

    def admit(self, task: Task) -> None:
        """Take charge of an attempt that is SUBMITTED."""
        self.live[task.task_id] = task
        if self._ending is not None:
            self.end_all(*self._ending)
        elif task.inputs is None or all(
            ref._value is not None and ref._value.failure is None for _, ref in task.inputs
        ):
            task.queue.push(task)
        else:
            refs = [ref for _, ref in task.inputs]
            self.move(task, WAITING)
            task.queue.hold(task)
            self._references.when_all_ready(refs, partial(self._arguments_ready, task))

    def admit_sent(self, task: Task) -> None:
        """The same, for a task that the thread which made it has already sent."""
        self.live[task.task_id] = task
        task.queue.sent_early(task)

    def may_finish_early(self, task: Task, reply: Reply) -> bool:
        """Whether the owner has nothing to learn from this reply, to a task with one result that it has not admitted.

        This and the next two methods are also for the thread that waits for the task.
        """
        if (
            reply.raised
            or reply.handoff
            or reply.retiring
            or reply.borrowing
            or reply.task_id != task.task_id
        ):
            return False
        function = task.recipe.function
        as_quick_as_before = function is None or reply.ended - reply.started <= 2e9 * (function.seconds or 0)
        return as_quick_as_before and bool(reply.values[0].data)

    def early_event(self, task: Task, reply: Reply, link: "Link") -> EventRecord | None:
        return self._events.final("task.finished", task, reply, link) if task.recipe.recorded else None

    def finished_early(self, task: Task, reply: Reply, link: "Link", ticket: int) -> None:
        """In place of `admit_sent` and `finish`, once `early_event` is written. It may be done twice, or at once."""
        ref, link.early_ticket, task.state = task.returns[0], ticket, FINISHED
        ref._link = _span_of(task)
        ref._value = reply.values[0]

    def disown(self, task: Task) -> None:
        """`.remote()` was interrupted. If that was between its event and its admission, the task ends here."""
        if task.state is SUBMITTED:
            self.move(task, CANCELLED, None, Failure("CANCELLED", "its submission was interrupted"))
            task.let_go()

    def depart(self, task: Task, link: "Link") -> Call:
        """It is being sent on this link. Returns the message."""
        self.move(task, SENT)
        task.link = link
        task.run += 1
        link.calls[task.task_id] = task
        call = Call(
            task.task_id,
            task.attempt,
            task.recipe.encoded,
            task.data,
            None,
            task.trace,
            task.depth,
            task.ticket,
        )
        if task.inputs:
            call.inputs = self._references.wire(task.inputs)
        if task.run:
            call.run, call.again = task.run, self._results.needed_again(task)
            task.heard, task.wanted = 0, set(call.again)
            call.first_new = EVERYTHING if task.rebuilding else task.stream.next_index if task.stream else 0
        return call

    def take_back(self, task: Task) -> bool:
        """It was sent and never began. False if it is not to be sent again."""
        task.link = None
        if task.state is SENT:
            self.move(task, QUEUED)
            return True
        self.end_cancelled(task)
        return False

    def finish(self, task: Task, reply: Reply, link: "Link") -> None:
        if reply.borrowing and (
            task.inputs or task.held or (task.recipe.function and task.recipe.function.refs)
        ):
            self._references.keep_until_borrowed(link.address, (task.inputs, task.held, task.recipe))
        state, returns, values = task.state, task.returns, reply.values
        if reply.raised is not None or not (
            state is SENT or (state is CANCELLING and task.queue.actor_id is None)
        ):
            self._finish_badly(task, reply, link)
            return
        del self.live[task.task_id]
        self.move(task, FINISHED, reply)
        plain = task.trace is None and not task.attempt and task.recipe.recorded
        span = (task.task_id, task.task_id[16:]) if plain else _span_of(task)
        if len(returns) == 1 and task.stream is None and values[0].data and not reply.handoff:
            returns[0]._link = span
            self._references.resolve(returns[0], values[0])
            return
        if (stream := task.stream) is not None:
            values = [stream.final_value(values[0])]
        for index, value in enumerate(values, 1):
            if returns:
                self._results.take_first(task, index, returns[index - 1], value, span)
            else:
                self._results.take_again(task, index, value, span)
        self._adopted(link, reply.handoff)
        if stream is not None:
            stream.end(None)
        self._lineage.remember(task)

    def yielded(self, task: Task | None, item: Yielded, link: "Link") -> None:
        if task is None or task.done:
            self._results.discard(item.task_id, item.index, item.value)
        else:
            task.heard, stream = item.index, task.stream
            if stream is not None and item.index == stream.next_index:
                ref = stream.next_ref()
                self._results.take_first(task, item.index, ref, item.value, _span_of(task))
                stream.add(ref)
            else:
                self._results.take_again(task, item.index, item.value, _span_of(task))
                if stream is not None:
                    stream.acknowledge()
                elif task.recipe.callee.backpressure:
                    running = partial(link.is_running, task.task_id)
                    self._peers.insist(link.address, Consumed(task.task_id, EVERYTHING), running)
        self._adopted(link, item.handoff)

    def worker_lost(self, task: Task, failure: Failure) -> None:
        """The process that was running it has gone."""
        self._results.abandon(task)
        if task.state is CANCELLING:
            self.end_cancelled(task)
        elif failure.overrun is not None and task.task_id in failure.overrun.stacks:
            self.time_out(task, failure.overrun.stacks[task.task_id], killed=failure)
        elif failure.reason == "KILLED" or not self.retry(task, failure):
            self.fail(task, failure)

    def time_out(
        self,
        task: Task,
        stack: str,
        reply: Reply | None = None,
        killed: Failure | None = None,
        may_retry: bool = True,
    ) -> None:
        """The attempt ran past its `timeout_s`. It either replied, or was `killed` with its process."""
        seconds = task.recipe.callee.timeout
        message = f"it ran past its timeout_s of {formatting.seconds(seconds)}"
        if killed is not None:
            process, exited = (
                "actor" if task.queue.actor_id else "worker",
                killed.overrun and killed.overrun.exited,
            )
            message += (
                f", and its {process} then exited"
                if exited
                else f" and did not stop, so its {process} was killed"
            )
        failure = Failure("TIMEOUT", message, killed.caused_by if killed else None)
        details = {
            "error_type": "TaskTimeoutError",
            "timeout_s": seconds,
            **({"stack": stack} if stack else {}),
        }
        if not (may_retry and self.retry(task, failure, reply, details)):
            error = failures.timeout_error(
                task.recipe.label, task.task_id, task.attempt + 1, failure, seconds, stack
            )
            self._settle(
                task, failures.as_value(error, self.move(task, FAILED, reply, failure, details) or failure)
            )

    def retry(
        self, task: Task, failure: Failure, reply: Reply | None = None, details: dict[str, Any] | None = None
    ) -> bool:
        """False if no retry is left. A drain's deadline spends none, and nor does another call's `timeout_s`."""
        free = failure.reason == "PREEMPTED" or failure.overrun is not None
        if task.state is not SENT or not ((free and task.recipe.retries != 0) or task.spend_retry()):
            return False
        self.move(task, RETRYING, reply, failure, details)
        self._next_attempt(task)
        if failure.reason == "OUT_OF_MEMORY" and task.queue.actor_id is None:
            delay = _AFTER_OUT_OF_MEMORY.delay(task.attempt)
            self._effects.later(delay, lambda: self.admit(task) if task.state is SUBMITTED else None)
        else:
            self.admit(task)
        return True

    def fail(
        self,
        task: Task,
        failure: Failure,
        error: exceptions.RayError | None = None,
        init_error: bytes | None = None,
    ) -> None:
        if not task.done:
            error = error or failures.task_error(task.recipe.label, task.task_id, task.attempt + 1, failure)
            outcome = self.move(task, FAILED, None, failure, {"error_type": type(error).__name__})
            raised = error if init_error is None else failures.OnLoad(failures.with_cause, error, init_error)
            self._settle(task, failures.as_value(raised, outcome or failure))

    def end_cancelled(self, task: Task, reply: Reply | None = None) -> None:
        if not task.done:
            failure, user = _CANCEL, task.cancelled_by
            if user is not None:
                failure = Failure("CANCELLED", f"it was cancelled by {user}", cancelled_by=user)
            error = failures.task_error(task.recipe.label, task.task_id, 1, failure)
            if reply is not None and reply.started and reply.raised is not None:
                error = failures.while_running(task.recipe.label, error)
            self._settle(
                task, failures.as_value(error, self.move(task, CANCELLED, reply, failure) or failure)
            )

    def is_call_of_an_actor(self, task_id: str) -> bool:
        return (task := self.live.get(task_id)) is not None and task.queue.actor_id is not None

    def cancel(self, task: Task, recursive: bool, user: str | None = None) -> None:
        task.cancelled_by = task.cancelled_by or user
        if (link := task.link) is None:
            self.end_cancelled(task)
            return
        if task.state is SENT:
            self.move(task, CANCELLING)

        def answered(running: Message | None) -> None:
            if running == Flag(False):
                link.channel.read_pending()
                if task.state is CANCELLING:
                    self.end_cancelled(task)

        request = Interrupt(task.task_id, recursive, user)
        self._peers.insist(link.address, request, partial(link.is_running, task.task_id), answered)

    def end_all(self, failure: Failure, value: Value) -> None:
        """The session is over. Every ending is written first, so that none shows as a failed dependency."""
        self._ending = (failure, value)
        tasks = list(self.live.values())
        for task in tasks:
            self.move(
                task, CANCELLED if failure.reason in ("JOB_ENDED", "CANCELLED") else FAILED, None, failure
            )
        for task in tasks:
            self._settle(task, value)

    def _next_attempt(self, task: Task) -> None:
        task.attempt += 1
        task.link, task.ready, task.leased, task.sent = None, 0, None, 0
        self.move(task, SUBMITTED)

    def _run_again(self, task: Task) -> None:
        task.spend_retry()
        self._next_attempt(task)
        self.admit(task)

    def _arguments_ready(self, task: Task) -> None:
        if task.state is not WAITING:
            return
        for _, ref in task.inputs or ():
            if (value := ref._value) is not None and (cause := value.failure) is not None:
                root = cause.message.removeprefix("an argument failed: ")
                failure = Failure("DEPENDENCY_FAILED", f"an argument failed: {root}", cause.caused_by)
                details = {"dependency": ids.maker_of(ref._id), "object": ref._id}
                outcome = self.move(task, FAILED, None, failure, details) or failure
                self._settle(task, failures.passed_on(task.recipe.label, value, outcome))
                return
        task.ready = self._now()
        self.move(task, QUEUED)
        task.queue.release(task)

    def _finish_badly(self, task: Task, reply: Reply, link: "Link") -> None:
        raised, kept = reply.raised, False
        if raised is not None and raised.left_results:
            self._results.abandon(task)
        failure = raised.value.failure if raised else None
        if raised is None or failure is None or failure.reason == "CANCELLED" or task.state is not SENT:
            self.end_cancelled(task, reply)
        elif failure.reason == "TIMEOUT":
            self.time_out(task, raised.traceback, reply)
        else:
            kept = self._raised(task, reply, raised, failure)
        for index, value in enumerate(() if kept else reply.values, 1):
            self._results.discard(task.task_id, index, value)
        self._adopted(link, reply.handoff)

    def _raised(self, task: Task, reply: Reply, raised: Raised, failure: Failure) -> bool:
        """Returns whether the results that it yielded before it raised were taken."""
        details: dict[str, Any] = {"error_type": raised.error_type, "traceback": raised.traceback}
        worth_retrying = raised.retry
        if raised.missing is not None:
            details |= {"object": raised.missing, "dependency": ids.maker_of(raised.missing)}
            # The worker could not get an argument that its owner still has, or is making again.
            worth_retrying = any(
                ref._id == raised.missing
                and ref._owner == self._peers.address
                and (ref._value is None or ref._value.failure is None)
                for _, ref in task.inputs or ()
            )
        if worth_retrying and self.retry(task, failure, reply, details):
            return False
        outcome, first_run = self.move(task, FAILED, reply, failure, details), bool(task.returns)
        for index, (ref, value) in enumerate(zip(task.returns, reply.values, strict=False), 1):
            self._results.take_first(task, index, ref, value, _span_of(task))
        self._settle(task, replace(raised.value, failure=outcome))
        return first_run

    def _settle(self, task: Task, error: Value) -> None:
        """It has ended without its results."""
        del self.live[task.task_id]
        stream, refs = task.stream, [*task.returns, *(task.lost or {}).values()]
        inner = self._references.adopt_inner(error)
        for ref in (task.lost or {}).values():
            if ref._value is None and error.failure is not None:
                self._events.object_lost(ref._id, error.failure, False, obstacle="TASK_ENDED")
        task.let_go()
        task.data, task.charge = b"", None
        if stream is not None and stream.keeps_items(error):
            stream.end(error, inner)
            self._results.take_first(task, 1, stream.completed, stream.final_value(error), None)
            stream = None
        for ref in refs:
            if ref._value is None:
                ref._inner = inner
                self._references.resolve(ref, error)
        if stream is not None:
            stream.end(error, inner)
        if task.link is None:
            task.queue.withdraw(task)

    def _adopted(self, link: "Link", handoff: int) -> None:
        if handoff:
            self._references.after_borrows(lambda: self._peers.to(link.address).post(Adopted(handoff)))


def _span_of(task: Task) -> Span:
    if not task.recipe.recorded:
        return None
    task_id = task.task_id
    span_id = ids.span_id(task_id, task.attempt)
    return task.trace.trace_id if task.trace else task_id, span_id
