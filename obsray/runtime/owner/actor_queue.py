"""One owner's calls of one actor: kept in order, sent straight to it, and retried or failed when it goes."""

import collections
from functools import partial
from typing import TYPE_CHECKING

from obsray.runtime.owner import failures
from obsray.runtime.owner.links import Link
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import CANCELLING, FINISHED, QUEUED, SENT, WAITING, Task
from obsray.wire.endpoint import CALLS, SIDE_CALLS
from obsray.wire.messages.base import Failure, Message, Refused, Wait
from obsray.wire.messages.calls import Reply
from obsray.wire.messages.control import ActorStatus, WatchActor

if TYPE_CHECKING:
    from obsray.runtime.owner.state import OwnerState

_PATIENCE_SECONDS = 0.25
_VERDICT_SECONDS = 15.0
_OWN_REASONS = ("OUT_OF_MEMORY", "NODE_DIED", "PREEMPTED")


class ActorQueue:
    """The calls that wait for an actor or for their arguments, and the links on which the others were sent."""

    def __init__(
        self, owner: "OwnerState", actor_id: str, label: str, ordered: bool, concurrency: int
    ) -> None:
        self.queue_id = owner.effects.random_id()
        self.actor_id: str | None = actor_id
        self.wait: Wait | None = None
        self.status = ActorStatus(0, "PENDING")
        self.held: list[Ref] = []
        """The references in its class and its constructor's arguments, for as long as that may have to run."""
        self.restartable = False
        self.owned = False
        """This process created the actor, which ends with it."""
        self._id, self._label, self._ordered, self._concurrency = actor_id, label, ordered, concurrency
        self._owner, self._effects, self._tasks = owner, owner.effects, owner.tasks
        self._lines: dict[str | None, collections.deque[Task]] = {}
        self._aside: set[Task] = set()
        """Calls that wait for their arguments outside the lines."""
        self._links: dict[int, Link] = {}
        self._address: str | None = None
        """Where calls go now. `None` while the actor is starting, or its fate is unknown."""
        self._retried: list[Task] | None = None
        self._watching = self._progressed = self._reviewing = False

    def outstanding(self) -> int:
        return sum(map(len, self._lines.values())) + sum(len(link.calls) for link in self._links.values())

    def watch(self) -> None:
        if not self._watching and self.status.state != "DEAD":
            self._watching = True
            self._owner.peers.ask_gcs(WatchActor(self._id, self.status.version), self._watch_answered)

    def idle_link(self, task: Task) -> tuple[Link, int] | None:
        link = self._links.get(CALLS)
        if link is None or link.calls or self._lines or self._address is None or task.recipe.callee.group:
            return None
        return link, 0

    def sent_early(self, task: Task) -> None:
        self._tasks.depart(task, self._links[CALLS])

    def push(self, task: Task) -> None:
        if self._address is not None and not self._lines:
            self._send(task)
        else:
            self._tasks.move(task, QUEUED)
            self._line_up(task)
            self._pump()

    def hold(self, task: Task) -> None:
        """It holds up the calls behind it, unless it has had its turn already."""
        if self._ordered and (not task.attempt or self._retried is not None):
            self._line_up(task)
            self._pump()
        else:
            self._aside.add(task)

    def release(self, task: Task) -> None:
        if task in self._aside:
            self._aside.remove(task)
            self._line_up(task)
        self._pump()

    def withdraw(self, task: Task) -> None:
        self._aside.discard(task)
        self._effects.soon(self._pump)

    def runs_one_at_a_time_in(self, address: str) -> bool:
        return self._concurrency == 1 and self.status.address == address

    def learn(self, status: ActorStatus) -> None:
        """After this, no call reaches a process that `status` says has gone."""
        before = self.status
        if before.state == "DEAD" or (status.version < before.version and status.state != "DEAD"):
            return
        self.status = status
        if status.address != before.address or status.state == "DEAD":
            self._drop_links(status.failure or Failure("ACTOR_DIED", "it was restarted"), process_ended=True)
        if status.state == "ALIVE" and status.address and self.held and not self.restartable:
            self._owner.references.keep_until_borrowed(status.address, self.held)
            self.held = []
        if status.state == "DEAD":
            self.held = []
            self._owner.actors.forget(self._id)
        self._pump()

    def _watch_answered(self, status: Message | None) -> None:
        if isinstance(status, ActorStatus):
            self._watching = False
            self.learn(status)
            self.watch()
        elif isinstance(status, Refused):
            self.learn(ActorStatus(0, "DEAD", failure=Failure("UNSCHEDULABLE", status.why)))

    def _line_up(self, task: Task) -> None:
        group = task.recipe.callee.group
        if self._retried is not None and task.attempt:
            self._retried.append(task)
        elif task.attempt:
            # It has had its turn, and calls in the line may be waiting for its result.
            self._lines.setdefault(group, collections.deque()).appendleft(task)
        else:
            self._lines.setdefault(group, collections.deque()).append(task)
        self.watch()

    def _pump(self) -> None:
        dead = self.status.state == "DEAD"
        for group, line in list(self._lines.items()):
            while line and (
                dead or line[0].state >= FINISHED or (self._address is not None and line[0].state is QUEUED)
            ):
                task = line.popleft()
                if dead:
                    self._fail(task, sent=task.run >= 0)
                elif task.state is QUEUED:
                    task.sent = self._effects.wall_ns()
                    self._send(task)
            if not line and self._lines.get(group) is line:
                del self._lines[group]
        if self._lines or self.wait is not None:
            self._review_soon()

    def _send(self, task: Task) -> None:
        kind = CALLS if task.recipe.callee.group is None else SIDE_CALLS
        link = self._links.get(kind) or self._connect(kind)
        call = self._tasks.depart(task, link)
        if len(link.calls) == 1:
            link.channel.send(call)
        else:
            link.channel.post(call)
            if not self._reviewing and len(link.calls) > self._concurrency:
                self._review_soon()

    def _connect(self, kind: int) -> Link:
        assert self._address is not None
        channel = self._owner.peers.connect(self._address, kind)
        link = self._links[kind] = Link(channel, self._answered, self._tasks.yielded)
        channel.on_close = partial(self._link_closed, kind, link)
        return link

    def _answered(self, task: Task, reply: Reply | None) -> None:
        self._progressed = True
        if self.wait is not None:
            self._review_soon()
        if reply is not None and task.link is not None:
            self._tasks.finish(task, reply, task.link)

    def _link_closed(self, kind: int, link: Link) -> None:
        def give_up() -> None:
            if self._links.get(kind) is link:
                self._drop_links(Failure("ACTOR_DIED", unreachable), process_ended=False)
                self._pump()

        if self._links.get(kind) is not link:
            return
        unreachable = f"it cannot be reached ({link.channel.error or 'closed'})"
        if link.channel.refused:
            del self._links[kind]
            failure = Failure("OUT_OF_DESCRIPTORS", unreachable)
            for task in link.calls.values():
                error = failures.actor_error(self._label, self._id, failure, final=False, sent=task.run > 0)
                self._tasks.fail(task, failure, error)
        else:
            self._address = None
            self._effects.later(_VERDICT_SECONDS, give_up)

    def _drop_links(self, failure: Failure, process_ended: bool) -> None:
        """Calls that were sent are retried ahead of those that wait, in their order, or fail."""
        self._address = None
        for link in list(self._links.values()):
            link.channel.read_pending()
        links, self._links, self._retried = self._links, {}, []
        dead = self.status.state == "DEAD"
        for link in links.values():
            link.channel.close()
            overrun = (
                failure.overrun if failure.overrun and failure.overrun.worker_id == link.worker_id else None
            )
            begun = None if overrun is None or overrun.begun is None else set(overrun.begun)
            for position, task in enumerate(link.calls.values()):
                self._owner.results.abandon(task)
                # An actor that runs one call at a time had not begun those behind the first.
                unbegun = process_ended and self._ordered and position >= self._concurrency
                never_ran = begun is not None and task.task_id not in begun
                if task.state is CANCELLING:
                    self._tasks.end_cancelled(task)
                elif task.state is SENT and overrun is not None and task.task_id in overrun.stacks:
                    self._tasks.time_out(task, overrun.stacks[task.task_id], None, failure, not dead)
                elif task.state is SENT and (never_ran or (unbegun and task.retries_left != 0)) and not dead:
                    self._tasks.take_back(task)
                    self._retried.append(task)
                elif dead or not self._tasks.retry(task, _of_a_call(failure)):
                    self._fail(task, sent=not never_ran or task.run > 0, failure=failure)
            link.calls.clear()
        retried, self._retried = self._retried, None
        for task in reversed(retried):
            self._lines.setdefault(task.recipe.callee.group, collections.deque()).appendleft(task)
        self._address = None if dead else self.status.address

    def _fail(self, task: Task, *, sent: bool, failure: Failure | None = None) -> None:
        status = self.status
        failure = failure or status.failure or Failure("ACTOR_DIED", "it has gone")
        if not task.done:
            error = failures.actor_error(
                self._label, self._id, failure, final=status.state == "DEAD", sent=sent
            )
            self._tasks.fail(task, _of_a_call(failure), error, status.init_error)

    def _review_soon(self) -> None:
        if not self._reviewing:
            self._reviewing = True
            self._effects.later(_PATIENCE_SECONDS, self._review)

    def _review(self) -> None:
        """Say why calls wait, once they have for a while. Whatever changes the answer asks for another review."""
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
        elif first is not None and first.state is WAITING and sum(map(len, self._lines.values())) > 1:
            message = (
                f"an earlier call, {first.recipe.label}, waits for its arguments, and calls keep their order"
            )
            wait = Wait("DEPENDENCY", message, {**about, "behind": first.task_id})
        if wait is None or (first is not None and first.recipe.recorded):
            self._owner.events.queue_waits(self, wait, first, self.outstanding())
        if self._progressed and len(sent) > self._concurrency:
            self._review_soon()
        self._progressed = False


def _of_a_call(failure: Failure) -> Failure:
    reason = failure.reason if failure.reason in _OWN_REASONS else "ACTOR_DIED"
    return Failure(reason, f"its actor has gone: {failure.message}", failure.caused_by, failure.overrun)
