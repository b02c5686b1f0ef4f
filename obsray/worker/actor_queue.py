"""One owner's calls of one actor: kept in order, sent straight to it, and retried or failed when it goes."""

import collections
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from obsray.common import ids
from obsray.transport.endpoint import CALLS, SIDE_CALLS
from obsray.transport.messages.base import Failure, Message, Wait
from obsray.transport.messages.calls import Reply
from obsray.transport.messages.control import ActorStatus, WatchActor
from obsray.worker import failures
from obsray.worker.links import Link
from obsray.worker.refs import ObjectRef
from obsray.worker.task import Task

if TYPE_CHECKING:
    from obsray.worker.session import Session

_PATIENCE_SECONDS = 0.25
_VERDICT_SECONDS = 15.0
_OWN_REASONS = ("OUT_OF_MEMORY", "NODE_DIED", "PREEMPTED")


class ActorQueue:
    def __init__(
        self, session: "Session", actor_id: str, label: str, ordered: bool, concurrency: int
    ) -> None:
        self.queue_id = ids.random_id()
        self.actor_id: str | None = actor_id
        self.wait: Wait | None = None
        self.session = session
        self.status = ActorStatus(0, "PENDING")
        self.held: list[ObjectRef[Any]] = []
        """The constructor's arguments, for as long as it may have to run."""
        self.restartable = False
        self.owned = False
        """This process created the actor, which ends with it."""
        self._id = actor_id
        self._label = label
        self._ordered = ordered
        self._concurrency = concurrency
        self._tasks = session.tasks
        self._lines: dict[str | None, collections.deque[Task]] = {}
        self._links: dict[int, Link] = {}
        self._address: str | None = None
        """Where calls go now. `None` while the actor is starting, or its fate is unknown."""
        self._retried: list[Task] | None = None
        self._progressed = self._reviewing = False

    @property
    def outstanding(self) -> int:
        return sum(map(len, self._lines.values())) + sum(len(link.calls) for link in self._links.values())

    def watch(self) -> None:
        self.session.ask_gcs(WatchActor(self._id, self.status.version), self._changed)

    def admit(self, task: Task) -> None:
        """It holds up the calls behind it."""
        if self._ordered:
            self._line_up(task)

    def push(self, task: Task) -> None:
        if self._address is not None and not self._lines:
            self._send(task)
            return
        if not (self._ordered and task.ready):
            self._line_up(task)
        self._pump()

    def withdraw(self, task: Task) -> None:
        self.session.loop.soon(self._pump)

    def learn(self, status: ActorStatus) -> None:
        """News that did not come from the watch, as after a `kill`: no further call may reach the old process."""
        self._changed(status, again=False)

    def _line_up(self, task: Task) -> None:
        if self._retried is not None and task.attempt:
            self._retried.append(task)
        else:
            self._lines.setdefault(task.recipe.callee.group, collections.deque()).append(task)
        self._review_soon()

    def _pump(self) -> None:
        dead = self.status.state == "DEAD"
        for group, line in list(self._lines.items()):
            while line and (
                dead or line[0].done or (self._address is not None and not line[0].waits_for_arguments)
            ):
                task = line.popleft()
                if dead:
                    self._fail(task, sent=task.attempt > 0)
                elif not task.done:
                    task.sent = time.time_ns()
                    self._send(task)
            if not line and self._lines.get(group) is line:
                del self._lines[group]

    def _send(self, task: Task) -> None:
        channel = CALLS if task.recipe.callee.group is None else SIDE_CALLS
        link = task.link = self._links.get(channel) or self._connect(channel)
        call, calls = task.call(0), link.calls
        calls[task.task_id] = task
        if len(calls) == 1:
            link.connection.send(call)
        else:
            link.connection.post(call)
            if not self._reviewing and len(calls) > self._concurrency:
                self._review_soon()

    def _connect(self, channel: int) -> Link:
        assert self._address is not None
        link = self._links[channel] = Link(self.session, self._address, channel, self._answered)
        link.connection.on_close = partial(self._link_closed, link)
        return link

    def _answered(self, task: Task, reply: Reply | None) -> None:
        self._progressed = True
        if reply is not None and task.link is not None:
            self._tasks.finish(task, reply, task.link)

    def _link_closed(self, link: Link) -> None:
        def give_up() -> None:
            if link in self._links.values():
                self._drop_links(
                    Failure("ACTOR_DIED", f"it cannot be reached ({link.connection.error or 'closed'})")
                )
                self._address = self.status.address
                self._pump()

        if link in self._links.values():
            self._address = None
            self.session.loop.later(_VERDICT_SECONDS, give_up)

    def _changed(self, status: Message | None, again: bool = True) -> None:
        if not isinstance(status, ActorStatus) or self.status.state == "DEAD":
            return
        before = self.status
        status = self.status = (
            status if status.version >= before.version or status.state == "DEAD" else before
        )
        if status.address != before.address or status.state == "DEAD":
            self._address = None
            self._drop_links(status.failure or Failure("ACTOR_DIED", "it was restarted"))
            self._address = status.address
        if status.state == "DEAD" or (status.state == "ALIVE" and not self.restartable):
            self.held = []
        if status.state == "DEAD":
            self.session.actors.pop(self._id, None)
        elif again:
            self.watch()
        self._pump()

    def _drop_links(self, failure: Failure) -> None:
        """Calls that were sent are retried ahead of those that wait, in their order, or fail."""
        for link in list(self._links.values()):
            link.connection.read_pending()
        links, self._links, self._retried = self._links, {}, []
        for link in links.values():
            link.connection.close()
            for position, task in enumerate(link.calls.values()):
                # An actor that runs one call at a time had not begun those behind the first.
                unbegun = position >= self._concurrency and self._ordered and task.retries_left != 0
                if task.cancelled:
                    self._tasks.end_cancelled(task)
                elif unbegun and self.status.state != "DEAD":
                    task.link = None
                    self._retried.append(task)
                elif self.status.state == "DEAD" or not self._tasks.retry(task, _of_a_call(failure)):
                    self._fail(task, sent=True, failure=failure)
            link.calls.clear()
        retried, self._retried = self._retried, None
        for task in reversed(retried):
            self._lines.setdefault(task.recipe.callee.group, collections.deque()).appendleft(task)

    def _fail(self, task: Task, *, sent: bool, failure: Failure | None = None) -> None:
        status = self.status
        failure = failure or status.failure or Failure("ACTOR_DIED", "it has gone")
        if not task.done:
            final = status.state == "DEAD"
            error = failures.actor_error(
                self._label, self._id, failure, status.init_error, final=final, sent=sent
            )
            self._tasks.fail(task, _of_a_call(failure), error)

    def _review_soon(self) -> None:
        if not self._reviewing:
            self._reviewing = True
            self.session.loop.later(_PATIENCE_SECONDS, self._review)

    def _review(self) -> None:
        """Say why calls wait, once they have for a while."""
        self._reviewing = False
        sent = self._links[CALLS].calls if CALLS in self._links else {}
        first = next((line[0] for line in self._lines.values() if line), None) or next(
            iter(sent.values()), None
        )
        wait, about = None, {"actor": self._id}
        if self._lines and self._address is None:
            state = "restarting" if self.status.incarnation else "not started yet"
            because = f" ({self.status.wait.reason}: {self.status.wait.message})" if self.status.wait else ""
            wait = Wait("ACTOR_NOT_READY", f"actor {self._label} is {state}{because}", about)
        elif len(sent) > self._concurrency and (self.wait is not None or not self._progressed):
            wait = Wait("ACTOR_BUSY", f"actor {self._label} is busy with earlier calls", about)
        elif first is not None and first.waits_for_arguments and sum(map(len, self._lines.values())) > 1:
            message = (
                f"an earlier call, {first.recipe.label}, waits for its arguments, and calls keep their order"
            )
            wait = Wait("DEPENDENCY", message, {**about, "behind": first.task_id})
        if wait is None or (first is not None and first.recipe.recorded):
            self._tasks.events.queue_waits(self, wait, first, self.outstanding)
        self._progressed = False
        if self._lines or len(sent) > self._concurrency:
            self._review_soon()


def _of_a_call(failure: Failure) -> Failure:
    reason = failure.reason if failure.reason in _OWN_REASONS else "ACTOR_DIED"
    return Failure(reason, f"its actor has gone: {failure.message}", failure.caused_by)
