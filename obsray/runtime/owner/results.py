"""Taking in a task's results, and freeing those that are stored.

Each run of a task stores under names of its own, so no run can replace what another made. A result that was
lost is taken from a later run only if nobody could have read it, or if the bytes are the same.
"""

from obsray.base import exceptions, ids
from obsray.runtime.owner import failures
from obsray.runtime.owner.effects import Effects
from obsray.runtime.owner.events import Events
from obsray.runtime.owner.peers import Peers
from obsray.runtime.owner.references import References
from obsray.runtime.owner.refs import Finalizer, Ref, WeakTable
from obsray.runtime.owner.task import Origin, Task
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Value
from obsray.wire.messages.objects import AbandonResults, FreeObjects

Span = tuple[str, str] | None


class Results:
    """Gives references their values, and tells the stores what is no longer needed."""

    def __init__(self, effects: Effects, peers: Peers, events: Events, references: References) -> None:
        self._effects, self._peers, self._events, self._references = effects, peers, events, references
        self._unfreed: list[tuple[str, str]] = []
        self._abandoned: dict[str, list[tuple[str, int, int]]] = {}

    def free_with(self, ref: Ref, name: str, node_id: str) -> None:
        """Free what that node stores under `name`, once `ref` is dropped. Also for a `ref` that is not shared yet."""
        if ref._finalizer is None:
            ref._finalizer = Finalizer(self._effects, self._dropped, [])
        ref._finalizer.argument.append((name, node_id))

    def take_first(self, task: Task, index: int, ref: Ref, value: Value, span: Span) -> None:
        if value.node is not None:
            ref._origin = Origin(task, index)
            if task.retries_left != 0:
                task.origins = task.origins or WeakTable()
                task.origins.add(index, ref._origin)
        self._give(ref, value, span)

    def take_again(self, task: Task, index: int, value: Value, span: Span) -> None:
        """An earlier run gave this result."""
        origin = task.origins.get(index) if task.origins and task.wanted and index in task.wanted else None
        if task.wanted:
            task.wanted.discard(index)
        if origin is None or not self._is_needed(origin):
            self.discard(task.task_id, index, value)
            return
        object_id = ids.object_id(task.task_id, index)
        ref = self._references.known.get(object_id)
        if origin.seen and value.digest != origin.digest:
            self.discard(task.task_id, index, value)
            if ref is not None and ref._value is None:
                self.give_up(
                    ref,
                    "CHANGED",
                    "no node has a copy of it, and its task gave other bytes when it was run again. "
                    "The first value may have been read, so the second cannot stand in for it",
                )
            return
        if ref is None:
            ref = self.remake(object_id, origin)
        if ref._value is None or value.data is None:
            self._events.object_rebuilt(object_id)
        self._give(ref, value, span)

    def remake(self, object_id: str, origin: Origin | None) -> Ref:
        """A pending reference to an object that was freed, kept for every task that may need it again."""
        ref = self._effects.new_ref(object_id, self._peers.address)
        ref._origin = origin
        ref = self._references.known.add(object_id, ref)
        for ancestor in origin.ancestors.values() if origin else ():
            ancestor.remade = ref
        return ref

    def needed_again(self, task: Task) -> dict[int, bytes]:
        """All that a new run should give again, so that one run makes up for everything that one death took."""
        origins = task.origins.values() if task.origins else ()
        return {each.index: each.digest if each.seen else b"" for each in origins if self._is_needed(each)}

    def give_up(self, ref: Ref, obstacle: str, why: str, cause: Failure | None = None) -> None:
        failure = Failure(cause.reason, why, cause.caused_by) if cause else Failure("NODE_DIED", why)
        failure = self._events.object_lost(ref._id, failure, False, obstacle=obstacle)
        error = failures.object_error(exceptions.ObjectReconstructionFailedError, ref._id, failure)
        self._references.resolve(ref, error)

    def discard(self, task_id: str, index: int, value: Value) -> None:
        if value.node is not None:
            self._free([(ids.stored_name(ids.object_id(task_id, index), value.run), value.node)])

    def abandon(self, task: Task) -> None:
        """Its run has ended badly, and may have stored results that it never reported."""
        if task.link is not None:
            self._effects.soon(self.send_frees)
            self._abandoned.setdefault(task.link.node_id, []).append((task.task_id, task.run, task.heard))

    def send_frees(self) -> None:
        unfreed, self._unfreed = self._unfreed, []
        if unfreed:
            self._peers.raylet.send(FreeObjects(unfreed))
        while self._abandoned:
            self._peers.raylet.send(AbandonResults(*self._abandoned.popitem()))

    def _give(self, ref: Ref, value: Value, span: Span) -> None:
        if value.node is not None:
            self._references.known.add(ref._id, ref)
            self.free_with(ref, ids.stored_name(ref._id, value.run), value.node)
        if ref._origin is not None:
            ref._origin.digest = value.digest
        if value.refs:
            ref._inner = self._references.adopt_inner(value)
        ref._link = span
        self._references.resolve(ref, value)

    def _is_needed(self, origin: Origin) -> bool:
        ref = self._references.known.get(ids.object_id(origin.task.task_id, origin.index))
        if ref is None:
            return bool(origin.ancestors.values())
        return ref._value is None or ref._value.node in self._peers.dead_nodes

    def _dropped(self, copies: list[tuple[str, str]]) -> None:
        """A store records the freeing, unless its node died with it. One that was drained has handed it on."""
        death = self._peers.dead_nodes.get(copies[-1][1]) if copies else None
        if death is not None and death.reason != "DRAINED":
            self._events.object_freed(ids.object_of(copies[-1][0]))
        self._free(copies)

    def _free(self, copies: list[tuple[str, str]]) -> None:
        if not self._unfreed:
            self._effects.soon(self.send_frees)
        self._unfreed += copies
