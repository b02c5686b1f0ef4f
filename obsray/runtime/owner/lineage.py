"""Making a lost object again, by running its task again.

A stored result holds the task that made it. A finished task does not hold its arguments, which would keep
every value of a pipeline in the store; it holds what is needed to make them again. Arguments that
were passed by value have no task to make them, so it holds those, unless they are very large.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from obsray.runtime.owner.refs import Finalizer, Ref
from obsray.runtime.owner.task import CANCELLED, FAILED, FINISHED, SENT, Ancestor, Ancestry, Origin, Task
from obsray.wire.messages.base import Failure

if TYPE_CHECKING:
    from obsray.runtime.owner.state import OwnerState

_TASK_BYTES = 1000
_LARGEST_BY_VALUE = 16 << 20
_NO_TASK = ("NO_TASK", "it came from `put` or was a very large argument, so no task can make it again")


class Lineage:
    """Keeps finished tasks within a limit of memory, and decides which of them to run again."""

    def __init__(self, owner: "OwnerState", limit: int, run_again: Callable[[Task], None]) -> None:
        self._effects, self._peers, self._events = owner.effects, owner.peers, owner.events
        self._references, self._results, self._run_again = owner.references, owner.results, run_again
        self._room = limit
        owner.references.on_lost = self.rebuild

    def remember(self, task: Task) -> None:
        """The task has finished, and may have stored results."""
        if task.retries_left != 0 and task.origins is not None:
            self._keep_ancestry(task)
        if task.ancestry is None:
            task.data, task.charge = b"", None
        lost, not_given = task.lost or {}, task.wanted or ()
        task.let_go()
        for index, ref in lost.items():
            if ref._value is None and index in not_given:
                why = "no node has a copy of it, and its task gave fewer items when it was run again"
                self._results.give_up(ref, "CHANGED", why)
            elif ref._value is None:
                self.rebuild(ref, None)

    def rebuild(self, ref: Ref, lost_from: str | None) -> None:
        """`ref` has no value. Give it one again, or the reason why it cannot have one."""
        cause = self._peers.dead_nodes.get(lost_from or "") or Failure(
            "NODE_DIED", "no node has a copy of it"
        )
        wanted = [ref]
        restarted: dict[Task, None] = {}
        while wanted:
            task = self._claim(wanted.pop(), cause, restarted)
            if task is not None and (ancestry := task.ancestry) is not None:
                task.ancestry = None
                task.inputs = [(at, self._revive(each, wanted)) for at, each in ancestry.inputs] or None
                task.held = [self._revive(each, wanted) for each in ancestry.held]
                restarted[task] = None
        for task in reversed(restarted):
            self._run_again(task)

    def _keep_ancestry(self, task: Task) -> None:
        given = task.inputs or ()
        inputs = [(position, self._ancestor(ref)) for position, ref in given]
        by_value = {
            ref: ref._value.size
            for position, ref in given
            if position is None and ref._value is not None and ref._value.size <= _LARGEST_BY_VALUE
        }
        inline = sum(len(each.inline.data or b"") for _, each in inputs if each.inline)
        size = _TASK_BYTES + len(task.data) + inline + sum(by_value.values())
        if task.charge is None and size <= self._room:
            self._room -= size
            task.charge = Finalizer(self._effects, self._refund, size)
        if task.charge is not None:
            task.ancestry = Ancestry(inputs, [self._ancestor(ref) for ref in task.held or ()], list(by_value))

    def _ancestor(self, ref: Ref) -> Ancestor:
        if (ancestor := ref._ancestor) is None:
            value = ref._value
            ancestor = Ancestor(ref, value if value is not None and value.data else None)
            self._references.known.add(ref._id, ref)
            if ref._origin is not None:
                ref._origin.ancestors.add(id(ancestor), ancestor)
            if value is not None or ref._origin is not None:
                ref._ancestor = ancestor
        return ancestor

    def _claim(self, ref: Ref, cause: Failure, restarted: dict[Task, None]) -> Task | None:
        """Put `ref` on its task's list, and return the task."""
        origin = ref._origin
        obstacle = None if origin is not None and origin.task in restarted else _obstacle(origin)
        if origin is None or obstacle is not None:
            kind, why = obstacle or _NO_TASK
            loss = cause.message
            if restarted:
                loss = f"it was freed before a result made from it was lost ({loss})"
            self._results.give_up(ref, kind, f"{loss}, and {why}", cause)
            return None
        if not restarted:
            self._events.object_lost(ref._id, cause, True)
        task = origin.task
        task.lost = task.lost or {}
        task.lost[origin.index] = ref
        return task

    def _revive(self, ancestor: Ancestor, wanted: list[Ref]) -> Ref:
        references = self._references
        if (ref := references.known.get(ancestor.object_id)) is not None:
            return ref
        if ancestor.owner != self._peers.address:
            return references.adopt(ancestor.object_id, ancestor.owner, ancestor.inline)
        ref = self._results.remake(ancestor.object_id, ancestor.origin)
        if ref._value is None and ancestor.inline is not None:
            ref._value = ancestor.inline
        elif ref._value is None:
            wanted.append(ref)
        return ref

    def _refund(self, size: int) -> None:
        self._room += size


def _obstacle(origin: Origin | None) -> tuple[str, str] | None:
    """Why a result cannot be made again: for `object.lost`, and in words."""
    if origin is None:
        return _NO_TASK
    task = origin.task
    if task.state in (FAILED, CANCELLED):
        return "TASK_ENDED", f"its task {'failed' if task.state is FAILED else 'was cancelled'}"
    if task.state is FINISHED and task.retries_left == 0:
        return (
            "NO_RETRIES",
            f"its task {'has no retries left' if task.recipe.retries else 'may not be retried'}",
        )
    if task.state is FINISHED and task.ancestry is None:
        return "LINEAGE_LIMIT", "its task was not kept within OBSRAY_LINEAGE_LIMIT"
    running = task.state is SENT and task.link is not None and not task.link.channel.closed
    if running and task.stream is not None and origin.index not in (task.wanted or ()):
        # It could be run again only after its end, and it may have none, or be waiting for this item's reader.
        return "STILL_RUNNING", "its generator is still running, and has passed that item"
    return None
