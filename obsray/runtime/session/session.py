"""One process's membership of a cluster: its sockets, its I/O thread, and the owner's state that they serve."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from obsray.base import current, exceptions, ids, settings, system
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.environments import packaging
from obsray.runtime.owner.state import OwnerState
from obsray.runtime.session import trays
from obsray.runtime.session.blocking import Blocking, Signal
from obsray.runtime.session.direct_calls import DirectCalls
from obsray.runtime.session.objects import Objects
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.session_loop import SessionLoop
from obsray.runtime.session.store_client import StoreClient
from obsray.runtime.session.submitting import Submit, Submitter
from obsray.runtime.session.terminal import Terminal
from obsray.runtime.session.threads import Threads
from obsray.runtime.session.work import Work
from obsray.telemetry import recorder, setup
from obsray.telemetry.records import Writer
from obsray.wire.connection import Connection, DirectWrite
from obsray.wire.endpoint import CONTROL, Endpoint
from obsray.wire.frames import frame, too_large
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.wire.loop import report_error
from obsray.wire.messages import calls, leases
from obsray.wire.messages.base import Failure, JobConfig, Message, Refused
from obsray.wire.messages.control import FinishJob
from obsray.wire.requests import OnAnswer, Respond, ignore

if TYPE_CHECKING:
    from obsray.runtime.executor.executor import Executor

T = TypeVar("T")

_INLINE_TOTAL = 10 << 20
_RELIEF_SECONDS = 0.05
_ENVELOPE_BYTES = 1024
"""Room for what is wrapped around a request on its way to the GCS."""

_FOR_THE_EXECUTOR = (leases.BecomeActor, leases.Retire, leases.ExitActor, leases.LimitReached)

_inherited: "list[Session]" = []
"""In a forked child: what keeps its views in place."""
hooks: "list[Callable[[Session], object]]" = []


class TensorSource(Protocol):
    """What a session needs of the tensors that this process holds for others."""

    def asked(self, request: calls.TensorRequest, answer: Respond) -> None: ...

    def close(self) -> None: ...


def in_every_session(hook: "Callable[[Session], object]") -> None:
    """Call `hook` with this process's session, if it has one, and with each that it starts later."""
    hooks.append(hook)
    if current.session is not None:
        hook(current.session)


class Session:
    """Runs an `OwnerState` on the I/O thread, and is its `Effects`.

    Any thread may call the public methods. They reach `owner` and `raylet` through `post`.

    The API uses only `submit`, `objects`, `work`, `references` and the methods here, so that a remote driver's
    session can stand in for this one.
    """

    remote_address: str | None = None
    """For a remote driver: the `ray://` address through which it reaches the cluster."""
    serve_files: Callable[[Any], Message] | None = None
    """For a remote driver: what answers a worker's `FileRequest`. It may block."""

    direct_calls: DirectCalls | None = None
    """A remote driver has none."""

    wall_ns = staticmethod(time.time_ns)
    random_id = staticmethod(ids.random_id)

    def __init__(
        self, worker_id: str, node: leases.NodeFacts, token: str, job: JobConfig, *, driver: bool
    ) -> None:
        system.raise_descriptor_limit()
        self.ended: BaseException | None = None
        """What using the session raises, once it is over."""
        self.worker_id, self.node, self.token, self.job = worker_id, node, token, job
        self.job_id, self.folder = job.job_id, ClusterFolder(Path(node.history))
        self.runtime_env = job.runtime_env
        self.code_version = object()
        """What was pickled or prepared for another is stale. It is replaced when the user edits a module."""
        self.executor: Executor | None = None
        self.tensors: list[TensorSource] = []
        """The first one counts, if two threads have each made one."""
        self._callbacks = Threads(8, "obsray-futures")
        self.task_ids = ids.TaskIds()
        self.loop = loop = SessionLoop()
        self.post, self.soon, self.later, self.deferred = loop.post, loop.soon, loop.later, loop.deferred
        self.blocking = Blocking(self)
        self._join(driver)
        self.inline_limit = _inline_limit(self.frame_limit)
        """How many bytes of values may travel inside one message."""
        self._terminal = Terminal() if driver else None
        self._thread = threading.Thread(target=self._run, name="obsray-io", daemon=True)
        if driver:
            loop.on_error = self._handler_raised

    @property
    def head(self) -> HeadInfo:
        """The active head, as far as this node has heard."""
        return self.folder.head_known_to(self.node.folder_id) or self.node.head

    def start(self) -> None:
        current.session = self
        self._thread.start()

    @cached_property
    def awaiting(self) -> ModuleType:
        from obsray.runtime.session import awaiting

        return awaiting

    def new_ref(self, object_id: str, owner: str) -> ObjectRef[Any]:
        return ObjectRef(object_id, owner, self)

    def check_alive(self, thing: object = None) -> None:
        if (ended := self.ended) is not None:
            raise type(ended)(f"{thing!r} cannot be used: {ended}" if thing is not None else str(ended))

    def call(self, action: Callable[..., T], *args: Any) -> T:
        """Run `action` on the I/O thread, after the commands that are queued, and return its result."""
        done = Signal()
        self.post(lambda: done.set(action(*args)))
        self.blocking.wait(done, None, lend_cpu=False)
        result: T = done.result
        return result

    def run_callback(self, function: Callable[..., object], *args: Any) -> None:
        """From the I/O thread: run something that may block, or is the user's, on another."""
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no thread.
            self._callbacks.submit(function, *args)
        self.loop.once(_RELIEF_SECONDS, self._relieve_callbacks)

    def _relieve_callbacks(self) -> None:
        if self._callbacks.relieve():
            self.loop.once(_RELIEF_SECONDS, self._relieve_callbacks)

    def tell_raylet(self, message: Message) -> None:
        """Returns once the kernel has the message, so that this process's death cannot take it back."""
        loop, write, sent = self.loop, DirectWrite(self.raylet, frame(message)), Signal()
        command = (self._send_rest, (write, sent))
        if loop.post_and_write(command, write, loop.turn):
            with contextlib.suppress(ValueError):
                loop.inbox.remove(command)
        elif not loop.in_step:
            self.blocking.wait(sent, None, lend_cpu=False)

    def check_size(self, request: Message, what: str) -> None:
        """Raises on the caller's thread if the request could not be sent to the GCS."""
        if why := too_large(frame(request), self.frame_limit - _ENVELOPE_BYTES, what):
            raise ValueError(why)

    def call_gcs(self, request: Message) -> Any:
        """Blocks. A GCS that is restarting is waited for, until the raylet gives up on it."""
        self.check_size(request, f"this request to the cluster ({type(request).__name__})")
        return self.request(self.ask_gcs, request)

    def ask_gcs(self, request: Message, on_answer: OnAnswer = ignore) -> None:
        """On the I/O thread."""
        self.owner.peers.ask_gcs(request, on_answer)

    def introduce(self) -> None:
        """Tell the raylet of this driver, once its job's files are uploaded."""
        self.post(self.raylet.send, self.hello)

    def say_goodbye(self) -> None:
        """On the I/O thread: this driver's job has ended."""
        self.raylet.send(leases.Goodbye())

    def deliver_records(self) -> None:
        """Returns once all that this process has recorded is in a journal's files. On a node, it always is."""

    def before_fork(self) -> None:
        self.store.prepare_for_child()

    def after_fork(self) -> None:
        """In the parent."""
        self.store.child_started()

    def request(self, ask: Callable[..., object], *args: Any) -> Any:
        """Have the I/O thread call `ask(*args, on_answer)`, which asks the GCS, and wait for the answer."""
        self.post(ask, *args, (answered := Signal()).set)
        if not self.blocking.wait(answered, None, lend_cpu=False) or (answer := answered.result) is None:
            raise exceptions.RaySystemError(
                "the request got no answer, because this process has lost its node"
            )
        if isinstance(answer, Refused) and answer.internal:
            raise exceptions.RaySystemError(answer.why)
        return answer

    def upload(self, env: dict[str, Any]) -> dict[str, Any]:
        """A runtime environment whose local files have been put where every node can get them."""
        return packaging.upload(env, GcsKeyValue(self.call_gcs, RUNTIME_ENV_NAMESPACE))

    def end(self, failure: Failure, error: exceptions.RayError) -> None:
        """On the I/O thread: fail whatever is unfinished, and wake whoever waits. Only the first call counts."""
        if self.ended is None:
            self.ended = error
            try:
                self.owner.end(failure, error)
            finally:
                self.blocking.wake_all()

    def close(self) -> None:
        """Stop the I/O thread once it has run the commands that are queued, among which is `end`."""
        self.post(self.loop.stop)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        if self._terminal is not None:
            self._terminal.close()
        self._callbacks.close()
        for source in self.tensors:
            source.close()
        recorder.close_journal()
        if current.session is self:
            current.session = None

    def _join(self, driver: bool) -> None:
        """Open the sockets and the journal, and make the parts that use them."""
        loop, node, job, token, worker_id = self.loop, self.node, self.job, self.token, self.worker_id
        self.endpoint = Endpoint(loop, token, worker_id, node.node_id)
        try:
            self.endpoint.listen(node.host, self._accept, node.ports)
        except OSError:
            loop.close()
            raise
        self.address, self.connect = self.endpoint.address, self.endpoint.connect
        self.hello = leases.Hello(self.address, job, os.getpid(), driver)
        self.raylet = self.endpoint.connect(node.raylet_address)
        self.raylet.on_message, self.raylet.on_close = self._from_raylet, self._raylet_closed
        self.raylet.on_ask = partial(self._asked_by_peer, self.raylet)
        self.frame_limit = self.raylet.limit
        source = "driver" if driver else "worker"
        writer = Writer(worker_id, source, node.node_id, os.getpid(), job.job_id, worker_id)
        self.journal = recorder.open_journal(self.folder.journals(node.folder_id), writer)
        self.record, self.record_cause = self.journal.append, self.journal.append_named
        setup.install(source)
        self.owner = OwnerState(
            self, self.hello, self.raylet, settings.LINEAGE_LIMIT.get(), _inline_limit(self.frame_limit)
        )
        self.references = self.owner.references
        self.store = StoreClient(self)
        self.direct_calls = DirectCalls(self)
        self.objects = Objects(self)
        self.work = Work(self)
        self.submit: Submit = Submitter(self).submit

    def _close_sockets(self) -> None:
        self.raylet.on_close = int
        self.raylet.flush()
        self.store.close()
        self.endpoint.close()

    def _abandon_sockets(self) -> None:
        self.endpoint.abandon()

    def _report_failure(self, failure: Failure) -> None:
        self.ask_gcs(FinishJob(self.job_id, "FAILED", failure))
        self.say_goodbye()

    def _run(self) -> None:
        try:
            self.loop.run()
            self._close_sockets()
            self.loop.step(block=False)
            self.loop.close()
        except BaseException:
            self.loop.on_error()

    def _send_rest(self, write: DirectWrite, sent: Signal) -> None:
        if not write.stop():
            self.raylet.send_frame(write.data)
        self.raylet.when_sent(sent.set)

    def _handler_raised(self) -> None:
        """A worker dies of this. A driver is the user's own process, so only its session and its job end."""
        text = f"obsray had an internal error, and this driver's session has ended: {report_error()}"
        if self.ended is None:
            failure = Failure("EXCEPTION", text)
            # The state may be what is broken. Waiters are woken all the same.
            with contextlib.suppress(Exception):
                self.end(failure, exceptions.RaySystemError(text))
            self._report_failure(failure)

    def _accept(self, connection: Connection, channel: int) -> None:
        if channel == CONTROL:
            connection.on_message = partial(self._from_peer, connection)
            connection.on_ask = partial(self._asked_by_peer, connection)
            connection.on_close = partial(self.owner.references.borrower_gone, connection)
        elif self.executor is not None:
            self.executor.accept(connection, channel)

    def _from_peer(self, connection: Connection, message: Message) -> None:
        if not self.owner.hear_peer(connection, message) and self.executor is not None:
            self.executor.told(message)

    def _asked_by_peer(self, connection: Connection, request: Message, answer: Respond) -> None:
        if self.owner.answer_peer(connection, request, answer):
            return
        if isinstance(request, calls.TensorRequest) and self.tensors:
            self.tensors[0].asked(request, answer)
        elif isinstance(request, calls.TryTray):
            answer(trays.can_read(request))
        elif self.executor is not None:
            self.executor.asked(request, answer)
        else:
            answer(Refused(f"a driver does not take {type(request).__name__}"))

    def _show(self, output: leases.Output) -> None:
        if self._terminal is not None:
            self._terminal.show(output)

    def _from_raylet(self, message: Message) -> None:
        if isinstance(message, leases.Output):
            self._show(message)
        elif isinstance(message, leases.NodeDied):
            self.owner.hear_raylet(message)
            if message.node_id != self.node.node_id:
                self.endpoint.disconnect_node(message.node_id)
        elif self.ended is not None:
            return
        elif isinstance(message, leases.JobCancelled):
            self._job_cancelled(message.failure)
        elif isinstance(message, _FOR_THE_EXECUTOR) and self.executor:
            self.executor.told(message)
        else:
            self.owner.hear_raylet(message)

    def _job_cancelled(self, failure: Failure) -> None:
        """The driver is its user's own process, which may be a notebook, so it is told and left running."""
        text = f"job {self.job_id} was cancelled by {failure.cancelled_by}"
        self._show(leases.warning(text))
        self.end(
            failure,
            exceptions.RaySystemError(f"{text}. To go on, call obsray.shutdown(), then obsray.init()"),
        )
        self.raylet.send(leases.Goodbye())

    def _raylet_closed(self) -> None:
        if self.executor is not None:
            os._exit(1)
        failure = self.owner.peers.dead_nodes.get(self.node.node_id) or Failure(
            "NODE_DIED", "its raylet has gone"
        )
        text = (
            f"this driver has lost its node ({failure.message}). Call obsray.shutdown(), then obsray.init()"
        )
        self.end(failure, exceptions.LocalRayletDiedError(text))


def _inline_limit(frame_limit: int) -> int:
    return min(_INLINE_TOTAL, frame_limit // 4)


def _before_fork() -> None:
    if (session := current.session) is not None:
        session.before_fork()


def _after_fork_in_parent() -> None:
    if (session := current.session) is not None:
        session.after_fork()


def _after_fork_in_child() -> None:
    """The child frees nothing and answers nobody, and its copies of the sockets must not hide the parent's death."""
    if (session := current.session) is not None:
        current.session, current.forked_from = None, session.remote_address or session.head.address
        _inherited.append(session)
        session.ended = exceptions.RaySystemError(
            "this process was forked, and the connection to the cluster belongs to its parent"
        )
        session._abandon_sockets()
        session.loop.close()
        session.loop.allow_collection()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
