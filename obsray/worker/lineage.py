"""Making a lost object again, by running its task again.

A stored result holds the task that made it. A finished task does not hold its arguments, which would keep
every value of a pipeline in the store; it holds what is needed to make them again. Arguments that
were passed by value have no task to make them, so it holds those, unless they are very large.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from obsray import exceptions
from obsray.common import ids, settings
from obsray.telemetry import recorder
from obsray.transport.messages.base import Failure
from obsray.transport.messages.calls import Value
from obsray.worker import failures
from obsray.worker.refs import Finalizer, ObjectRef
from obsray.worker.task import Task

if TYPE_CHECKING:
    from obsray.worker.session import Session

Ref = ObjectRef[Any]
_TASK_BYTES = 1000
_LARGEST_BY_VALUE = 16 << 20


class _Ancestor(NamedTuple):
    object_id: str
    owner: str
    inline: Value | None
    maker: Task | None


class Ancestry(NamedTuple):
    inputs: list[tuple[int | str | None, _Ancestor]]
    held: list[_Ancestor]
    charge: Finalizer
    by_value: list[Ref]


def _ancestor(ref: Ref) -> _Ancestor:
    value = ref._value
    inline = value if value is not None and value.data is not None else None
    if inline is None:
        ref._session.references.known[ref._id] = ref
    return _Ancestor(ref._id, ref._owner, inline, ref._maker)


class Lineage:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._room = settings.LINEAGE_LIMIT.get()

    def remember(self, task: Task) -> None:
        """The task has finished, and may have stored results."""
        if task.retries_left != 0 and task.ancestry is None:
            inputs = [(position, _ancestor(ref)) for position, ref in task.inputs or ()]
            by_value = {
                ref: ref._value.size
                for position, ref in task.inputs or ()
                if position is None and ref._value is not None and ref._value.size <= _LARGEST_BY_VALUE
            }
            size = (
                _TASK_BYTES
                + sum(by_value.values())
                + len(task.data)
                + sum(len(each.inline.data or b"") for _, each in inputs if each.inline)
            )
            if size <= self._room:
                self._room -= size
                held = [_ancestor(ref) for ref in task.held or ()]
                charge = Finalizer(self._session, self._refund, size)
                task.ancestry = Ancestry(inputs, held, charge, list(by_value))
        lost = task.lost or ()
        task.returns, task.lost, task.inputs, task.held, task.anchor, task.stream = (
            [],
            None,
            None,
            None,
            None,
            None,
        )
        if task.ancestry is None:
            task.data = b""
        for ref in lost:
            if ref._value is None:
                self.rebuild(ref, None)

    def rebuild(self, ref: Ref, lost_from: str | None) -> None:
        """`ref` has no value. Give it one again, or the reason why it cannot have one."""
        death = self._session.dead_nodes.get(lost_from or "")
        cause = death or Failure("NODE_DIED", "no node has a copy of it")
        wanted = [ref]
        restarted: list[Task] = []
        while wanted:
            if (task := self._claim(wanted.pop(), cause, freed=bool(restarted))) is not None:
                assert task.ancestry is not None
                task.inputs = [(at, self._revive(each, wanted)) for at, each in task.ancestry.inputs] or None
                task.held = [self._revive(each, wanted) for each in task.ancestry.held]
                restarted.append(task)
        for task in reversed(restarted):
            self._session.tasks.begin(task)

    def rebuilt(self, ref: Ref) -> None:
        recorder.record("object.reconstructed", ref._id, attributes={"task": ids.maker_of(ref._id)})

    def _claim(self, ref: Ref, cause: Failure, freed: bool) -> Task | None:
        """Put `ref` on its task's list. Returns the task if that must now be started again."""
        task = ref._maker
        obstacle = _obstacle(task)
        message = cause.message if obstacle is None else f"{cause.message}, and {obstacle}"
        if freed and obstacle is not None:
            message = f"it was freed before a result made from it was lost ({cause.message}), and {obstacle}"
        event_id = cause.caused_by
        if not freed or obstacle is not None:
            event_id = recorder.record(
                "object.lost", ref._id, reason=cause.reason, message=message, caused_by=cause.caused_by,
                attributes={"task": ids.maker_of(ref._id), "will_rebuild": obstacle is None},
            )  # fmt: skip
        if task is None or obstacle is not None:
            failure = Failure(cause.reason, message, event_id)
            error = failures.object_error(exceptions.ObjectReconstructionFailedError, ref._id, failure)
            self._session.references.resolve(ref, error)
            return None
        task.lost = [*(task.lost or ()), ref]
        if not task.done:
            return None
        task.spend_retry()
        task.attempt += 1
        task.done, task.link, task.ready, task.leased, task.sent = False, None, 0, None, 0
        return task

    def _revive(self, ancestor: _Ancestor, wanted: list[Ref]) -> Ref:
        session = self._session
        if (ref := session.references.known.get(ancestor.object_id)) is not None:
            return ref
        if ancestor.owner != session.address and ancestor.inline is None:
            return session.references.adopt(ancestor.object_id, ancestor.owner)
        ref = session.references.known[ancestor.object_id] = ObjectRef(
            ancestor.object_id, ancestor.owner, session
        )
        ref._value, ref._maker = ancestor.inline, ancestor.maker
        if ancestor.inline is None:
            wanted.append(ref)
        return ref

    def _refund(self, size: int) -> None:
        self._room += size


def _obstacle(task: Task | None) -> str | None:
    if task is None:
        return "it came from `put` or was a very large argument, so there is no task to run again"
    if not task.done:
        return None
    if task.cancelled:
        return "its task was cancelled"
    if task.retries_left == 0:
        return "its task has no retries left" if task.recipe.retries else "its task may not be retried"
    return "its task failed, or was not kept within OBSRAY_LINEAGE_LIMIT" if task.ancestry is None else None
