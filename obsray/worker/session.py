"""One process's membership of a cluster: its connections, its thread, and its parts.

The session's thread handles every message under `lock`. Users' threads take the same lock to submit, and
send from there if the link is idle.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from obsray import exceptions
from obsray.common import ids
from obsray.common.layout import ClusterFolder
from obsray.telemetry import recorder, setup
from obsray.telemetry.records import Writer
from obsray.transport import messages
from obsray.transport.connection import Connection, OnAnswer
from obsray.transport.endpoint import CONTROL, Endpoint, node_of
from obsray.transport.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.transport.loop import Loop
from obsray.transport.messages import calls, leases
from obsray.transport.messages.base import Done, Failure, JobConfig, Message
from obsray.transport.messages.control import WarnDriver
from obsray.worker import failures
from obsray.worker.actor_queue import ActorQueue
from obsray.worker.blocking import Blocking, Signal
from obsray.worker.groups import Groups
from obsray.worker.leasing import Leasing
from obsray.worker.lineage import Lineage
from obsray.worker.objects import Objects
from obsray.worker.references import References
from obsray.worker.store_client import StoreClient
from obsray.worker.tasks import Tasks

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from obsray.worker.executor import Executor

active: "Session | None" = None
forked_from: str | None = None
"""In a forked child: the address of the cluster that its parent is part of."""


_hooks: "list[Callable[[Session], object]]" = []


class TensorHolder(Protocol):
    def asked(self, request: calls.TensorRequest, answer: Callable[[Message], None]) -> None: ...

    def close(self) -> None: ...


def in_every_session(hook: "Callable[[Session], object]") -> None:
    """Call `hook` with this process's session, if it has one, and with each that it starts later."""
    _hooks.append(hook)
    if active is not None:
        hook(active)


def run_hooks(session: "Session") -> None:
    for hook in _hooks:
        hook(session)


def current() -> "Session | None":
    return active


def require() -> "Session":
    if active is None:
        raise exceptions.RaySystemError("obsray has not been started here: call obsray.init() first")
    return active


class Session:
    def __init__(
        self, worker_id: str, node: leases.NodeFacts, token: str, job: JobConfig, *, driver: bool
    ) -> None:
        self.ended: BaseException | None = None
        """What using the session raises, once it is over."""
        self.worker_id, self.node, self.token, self.job = worker_id, node, token, job
        self.job_id, self.head, self.folder = job.job_id, node.head, ClusterFolder(Path(node.history))
        self.runtime_env = job.runtime_env
        self.executor: Executor | None = None
        self.tensors: TensorHolder | None = None
        self.callback_pool: ThreadPoolExecutor | None = None
        self.dead_nodes: dict[str, Failure] = {}
        self.actors: dict[str, ActorQueue] = {}
        self.task_ids = ids.TaskIds()
        self._finalized: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._finalizing = False
        self._peers: dict[str, Connection] = {}
        self.loop = Loop()
        self.lock = self.loop.lock
        self.endpoint = Endpoint(self.loop, token, worker_id, node.node_id)
        self.endpoint.listen(node.host, self._accept)
        self.address = self.endpoint.address
        self.hello = leases.Hello(self.address, job, os.getpid(), driver)
        self.raylet = self.endpoint.connect(node.raylet_address)
        self.raylet.on_message, self.raylet.on_close = self._from_raylet, self._raylet_closed
        source = "driver" if driver else "worker"
        writer = Writer(worker_id, source, node.node_id, os.getpid(), job.job_id, worker_id)
        self.journal = recorder.open_journal(self.folder.journals(node.node_id), writer)
        setup.install(source)
        self.blocking = Blocking(self)
        self.references = References(self)
        self.store = StoreClient(self)
        self.objects = Objects(self)
        self.tasks = Tasks(self)
        self.lineage = Lineage(self)
        self.leases = Leasing(self)
        self.groups = Groups(self)
        self._thread = threading.Thread(target=self.loop.run, name="obsray-io", daemon=True)

    def start(self) -> None:
        global active
        active = self
        self._thread.start()

    @cached_property
    def awaiting(self) -> ModuleType:
        from obsray.worker import awaiting

        return awaiting

    def check_alive(self, thing: object = None) -> None:
        if (ended := self.ended) is not None:
            raise type(ended)(f"{thing!r} cannot be used: {ended}" if thing is not None else str(ended))

    def peer(self, address: str) -> Connection:
        """The connection on which this process asks things of another worker or driver."""
        connection = self._peers.get(address)
        if connection is None or connection.closed:
            connection = self._peers[address] = self.endpoint.connect(address)
            connection.on_close = partial(self._forget_peer, connection)
            connection.send(calls.Introduce(self.address))
            if node_of(address) in self.dead_nodes:
                connection.close()
        return connection

    def ask_gcs(self, request: Message, on_answer: OnAnswer = bool) -> None:
        self.raylet.ask(leases.ForGcs(messages.raw(request)), on_answer)

    def call_gcs(self, request: Message, timeout: float | None = None) -> Any:
        """Blocks. A GCS that is restarting is waited for, until the raylet gives up on it."""
        answered = Signal()
        self.ask_gcs(request, answered.set)
        if not self.blocking.wait(answered, timeout, lend_cpu=False) or answered.result is None:
            raise exceptions.RaySystemError("the GCS did not answer")
        return answered.result

    def upload(self, env: dict[str, Any]) -> dict[str, Any]:
        """A runtime environment whose local files have been put where every node can get them."""
        if env.keys() <= {"env_vars"}:
            return env
        from obsray.runtime_env import packaging

        return packaging.upload(env, GcsKeyValue(self.call_gcs, RUNTIME_ENV_NAMESPACE))

    def warn_driver(self, text: str) -> None:
        self.ask_gcs(WarnDriver(self.job_id, text))

    def finalize(self, action: Callable[[Any], object], argument: Any) -> None:
        """For finalizers, which may run on any thread at any moment: this takes no lock."""
        self._finalized.append((action, argument))
        if not self._finalizing:
            self._finalizing = True
            self.loop.soon(self.run_finalizers)

    def run_finalizers(self) -> None:
        self._finalizing = False
        while self._finalized:
            action, argument = self._finalized.popleft()
            action(argument)

    def end(self, failure: Failure, error: BaseException) -> None:
        """Fail whatever is unfinished, and wake whoever waits. Any number of callers may."""
        with self.lock:
            if self.ended is not None:
                return
            self.run_finalizers()
            self.ended = error
            value = failures.as_value(error, failure)
            self.tasks.end_all(failure, value)
            self.references.fail_pending(value)
            for signal in list(self.blocking.signals):
                signal.set()

    def close(self) -> None:
        """After `end`."""
        global active
        self.loop.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with self.lock:
            self.store.close()
            self.endpoint.close()
            self.loop.step(block=False)
            self.loop.close()
        if self.callback_pool is not None:
            self.callback_pool.shutdown(wait=False)
        if self.tensors is not None:
            self.tensors.close()
        recorder.close_journal()
        if active is self:
            active = None

    def _forget_peer(self, connection: Connection) -> None:
        if self._peers.get(connection.peer) is connection:
            del self._peers[connection.peer]

    def _accept(self, connection: Connection, channel: int) -> None:
        if channel == CONTROL:
            connection.on_message = partial(self._from_peer, connection)
            connection.on_ask = partial(self._asked_by_peer, connection)
            connection.on_close = partial(self.references.borrower_gone, connection)
        elif self.executor is not None:
            self.executor.accept(connection, channel)

    def _from_peer(self, connection: Connection, message: Message) -> None:
        if isinstance(message, calls.Release):
            self.references.take_back(connection, message)
        elif isinstance(message, calls.Introduce):
            connection.peer = message.address
        elif isinstance(message, calls.Cancel):
            self.tasks.cancel(message.task_id, message.force, message.recursive)
        elif self.executor is not None:
            self.executor.told(message)

    def _asked_by_peer(
        self, connection: Connection, request: Message, answer: Callable[[Message], None]
    ) -> None:
        if isinstance(request, calls.Borrow):
            self.references.lend(connection, request)
            answer(Done())
        elif isinstance(request, calls.Fetch):
            self.references.serve(request, answer)
        elif isinstance(request, calls.TensorRequest) and self.tensors is not None:
            self.tensors.asked(request, answer)
        elif self.executor is not None:
            self.executor.asked(request, answer)

    def _from_raylet(self, message: Message) -> None:
        if isinstance(message, leases.Output):
            _show(message)
        elif isinstance(message, leases.NodeDied):
            self.dead_nodes[message.node_id] = message.failure
            if message.node_id != self.node.node_id:
                self.leases.node_died(message.node_id, message.failure)
                self.endpoint.disconnect_node(message.node_id)
        elif self.ended is not None:
            return
        elif (
            isinstance(message, leases.BecomeActor | leases.Retire | leases.ExitActor)
            and self.executor is not None
        ):
            self.executor.told(message)
        else:
            self.leases.hear(self.raylet, message)

    def _raylet_closed(self) -> None:
        if self.executor is not None:
            os._exit(1)
        failure = self.dead_nodes.get(self.node.node_id) or Failure("NODE_DIED", "its raylet has gone")
        text = (
            f"this driver has lost its node ({failure.message}). Call obsray.shutdown(), then obsray.init()"
        )
        self.end(failure, exceptions.LocalRayletDiedError(text))


def _show(output: leases.Output) -> None:
    stream = sys.stdout if output.stream == "stdout" else sys.stderr
    text = "".join(f"{output.prefix} {line}\n" for line in output.lines)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except (AttributeError, OSError, ValueError):
        pass  # The driver has no terminal any more. The lines are in the history.


def _after_fork() -> None:
    """The child frees nothing and answers nobody, and its copies of the sockets must not hide the parent's death."""
    global active, forked_from
    if (session := active) is not None:
        active, forked_from = None, session.head.address
        session.ended = exceptions.RaySystemError("it belongs to the process that this one was forked from")
        session.endpoint.abandon()
        session.loop.close()
        session.lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
