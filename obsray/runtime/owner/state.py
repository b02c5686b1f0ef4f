"""The owner's decisions, joined up: messages and commands come in, and `Effects` go out."""

from obsray.base import exceptions, ids
from obsray.runtime.owner import cancelling, failures
from obsray.runtime.owner.actors import Actors
from obsray.runtime.owner.effects import Channel, Effects
from obsray.runtime.owner.events import Events
from obsray.runtime.owner.leasing import Leasing
from obsray.runtime.owner.peers import Peers
from obsray.runtime.owner.references import References
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.results import Results
from obsray.runtime.owner.task import WAITING, Task, makers_of, owners_of
from obsray.runtime.owner.tasks import Tasks
from obsray.wire.messages import calls, control, leases
from obsray.wire.messages.base import Done, Failure, Message
from obsray.wire.requests import Respond


class OwnerState:
    """All that one driver or worker knows of its tasks, objects, leases and actors.

    One thread calls it, a message at a time, and nothing in it waits. Other threads queue commands with
    `Effects.soon`; the few methods that they may call themselves say so.
    """

    def __init__(
        self, effects: Effects, hello: leases.Hello, raylet: Channel, lineage_limit: int, inline_limit: int
    ) -> None:
        self.effects: Effects = effects
        self.events: Events = Events(effects)
        self.peers: Peers = Peers(effects, hello.address, raylet)
        self.references: References = References(effects, self.peers, self.events, inline_limit)
        self.results: Results = Results(effects, self.peers, self.events, self.references)
        self.tasks: Tasks = Tasks(self, lineage_limit)
        self.leasing = Leasing(self, hello)
        self.actors: Actors = Actors(self)

    @property
    def is_needed(self) -> bool:
        """Ownership never moves, so a process stays for as long as others need what it owns."""
        return bool(self.tasks.live) or self.references.needed_by_others or self.actors.owns_any

    def hear_raylet(self, message: Message) -> None:
        if isinstance(message, leases.NodeDied):
            self.peers.dead_nodes.put(message.node_id, message.failure)
            if message.node_id != self.peers.node_id:
                self.leasing.node_died(message.node_id, message.failure)
        else:
            self.leasing.hear(self.peers.raylet, message)

    def hear_peer(self, peer: Channel, message: Message) -> bool:
        """False if the message is not for an owner."""
        if isinstance(message, calls.Release):
            self.references.take_back(peer, message)
        elif isinstance(message, calls.Introduce):
            peer.peer = message.address
        elif isinstance(message, calls.Cancel):
            self.cancel(message, self.peers.address)
        else:
            return False
        return True

    def answer_peer(self, peer: Channel, request: Message, answer: Respond) -> bool:
        """False if the request is not for an owner."""
        if isinstance(request, calls.Borrow):
            self.references.lend(peer, request)
            answer(Done())
        elif isinstance(request, calls.Borrows):
            self.references.after_borrows(lambda: answer(Done()))
        elif isinstance(request, calls.Fetch):
            self._serve(peer, request, answer)
        elif isinstance(request, control.CancelTasks):
            cancelling.cancel_named(self, request, answer)
        else:
            return False
        return True

    def cancel(self, request: calls.Cancel, owner: str) -> None:
        if owner != self.peers.address:
            self.peers.to(owner).send(request)
        elif (task := self.tasks.live.get(request.task_id)) is not None:
            self.tasks.cancel(task, request.recursive, request.user)
            if request.force and task.queue.actor_id is None:
                self.leasing.kill_running(task, Failure("CANCELLED", "its task was cancelled with force"))

    def cancel_children(self, parent: str, user: str | None = None) -> None:
        for task in [task for task in self.tasks.live.values() if task.parent == parent]:
            self.cancel(calls.Cancel(task.task_id, False, True, user), self.peers.address)

    def end(self, failure: Failure, error: exceptions.RayError) -> None:
        """Fail whatever is unfinished."""
        value = failures.as_value(error, failure)
        self.leasing.return_idle()
        self.results.send_frees()
        self.tasks.end_all(failure, value)
        self.references.fail_pending(value)

    def describe(self, ref: Ref) -> str:
        """The short answer to why this is not ready, followed down to the root."""
        live = self.tasks.live
        first = task = live.get(ids.maker_of(ref._id))
        if owners := owners_of([ref], self.peers.address):
            return (
                f"object {ids.short(ref._id)} has not come from its owner, process {ids.short(owners[0])}: it is not "
                f"ready, or that process is not answering. {failures.see_why(ids.maker_of(ref._id))}"
            )
        if first is None or task is None:
            return f"object {ids.short(ref._id)} is not ready. {failures.see_why(ids.maker_of(ref._id))}"
        while task.state is WAITING:
            makers = makers_of(task.inputs or [], pending_only=True)
            if not makers or makers[0] not in live:
                break
            task = live[makers[0]]
        if task.state is WAITING:
            state = "waits for an argument that another process makes (DEPENDENCY)"
        elif (wait := task.queue.wait) is not None and (task.link is None or wait.reason == "ACTOR_BUSY"):
            state = f"is queued ({wait.reason}): {wait.message}"
        else:
            state = "is queued" if task.link is None else f"is with worker {ids.short(task.link.worker_id)}"
        if task is not first:
            state = f"waits for its arguments (DEPENDENCY), and so for {task.recipe.label}, which {state}"
        return f"{first.recipe.label} {state}. {failures.see_why(first.task_id)}"

    def _serve(self, peer: Channel, request: calls.Fetch, answer: Respond) -> None:
        ref = self.references.known.get(request.object_id)
        if ref is not None and request.lost_run is not None:
            self.references.report_missing(ref, request.lost_run)
        if ref is not None and ref._value is None and ref._origin and self._needs_a_turn_in(ref, peer.peer):
            failure = Failure("NODE_DIED", "only the actor that is waiting for it can make it again")
            answer(calls.Fetched(failures.object_error(exceptions.ObjectLostError, ref._id, failure)))
        else:
            self.references.serve(ref, request.object_id, answer)

    def _needs_a_turn_in(self, ref: Ref, address: str) -> bool:
        """Whether making `ref` again takes a call of the actor at `address`, which would wait for itself."""
        seen: set[Task] = set()
        refs = [ref]
        while refs:
            origin = refs.pop()._origin
            if origin is not None and not (task := origin.task).done and task not in seen:
                if task.queue.runs_one_at_a_time_in(address):
                    return True
                seen.add(task)
                refs += [each for _, each in task.inputs or ()]
        return False
