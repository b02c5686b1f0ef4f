"""One process's connection to the raylet: a driver, a worker, an owner on another node, or another raylet."""

import zlib
from typing import TYPE_CHECKING

from obsray.base import settings, versions
from obsray.runtime.environments import spec
from obsray.runtime.raylet.hosted_actors import ActorRequest
from obsray.runtime.raylet.leases import Lease, Request, Worker
from obsray.runtime.raylet.worker_process import WorkerProcess
from obsray.wire import messages
from obsray.wire.connection import Connection
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages import control, leases
from obsray.wire.messages.base import Done, Failure, JobConfig, Message, NodeView, Refused, Wait
from obsray.wire.requests import Respond

if TYPE_CHECKING:
    from obsray.runtime.raylet.raylet import Raylet

_TERMINAL_BACKLOG = 8 << 20


class TaskRequest(Request):
    """An owner's request for a lease, whose outcome is sent to that owner."""

    def __init__(self, client: "Client", job: JobConfig, message: leases.RequestLease) -> None:
        requester = (client, repr(message.demand), spec.digest(message.runtime_env))
        super().__init__(requester, message.demand, message.label, job, message.runtime_env)
        self.depth, self.backlog, self.stay = message.depth, message.backlog, message.sent_here
        self.retriable, self.trace = message.retriable, message.trace
        self.client = client
        self._number = message.request

    @property
    def source(self) -> int:
        owner = self.client.hello and self.client.hello.address
        return zlib.crc32(repr((owner, self.demand, self.env)).encode())

    def contested(self) -> None:
        self.client.send(leases.RequestMore(self._number))

    def waiting(self, wait: Wait) -> None:
        self.client.send(leases.LeaseWaiting(self._number, wait))

    def spilled(self, node: NodeView) -> None:
        self._answer(leases.LeaseSpilled(self._number, node.address))

    def failed(self, failure: Failure) -> None:
        self._answer(leases.LeaseFailed(self._number, failure))

    def granted(self, lease: Lease, worker: Worker) -> None:
        self._answer(leases.LeaseGranted(self._number, lease.number, worker.address, lease.allocated_ns))

    def lost(self, lease: Lease, started: int, failure: Failure) -> None:
        self.client.send(leases.WorkerLost(lease.number, started, failure))

    def wanted(self, lease: Lease) -> None:
        self.client.send(leases.LeaseWanted(lease.number))

    def recalled(self, lease: Lease, started: int) -> None:
        self.client.send(leases.LeaseRecalled(lease.number, started))

    def _answer(self, message: Message) -> None:
        self.client.requests.pop(self._number, None)
        self.client.send(message)


class Client:
    """Serves one connection, and undoes its requests and leases when it ends. Only the raylet's loop touches it."""

    def __init__(self, raylet: "Raylet", connection: Connection) -> None:
        self.requests: dict[int, TaskRequest] = {}
        self.hello: leases.Hello | None = None
        self.send, self.ask = connection.send, connection.ask
        self._raylet = raylet
        self._connection = connection
        self._worker: WorkerProcess | None = None
        self._left = False
        self._lines_withheld = 0
        connection.on_message, connection.on_ask, connection.on_close = self._told, self._asked, self._closed

    def show(self, output: leases.Output) -> None:
        """A driver that does not keep up misses lines on its terminal, and is told how many."""
        if self._connection.backlog > _TERMINAL_BACKLOG:
            self._lines_withheld += len(output.lines)
            return
        if count := self._lines_withheld:
            self.send(leases.lines_not_shown(count))
            self._lines_withheld = 0
        self.send(output)

    def _asked(self, request: Message, answer: Respond) -> None:
        raylet = self._raylet
        if isinstance(request, leases.ForGcs):
            inner = messages.decode(request.body)
            if isinstance(inner, control.GetClusterState):
                raylet.core.queue.permits.report()
                raylet.report(whole=True)
            watching = isinstance(inner, control.WatchActor | control.WatchGroup)
            raylet.core.gcs.ask(request.body, answer, self if watching else None)
        elif isinstance(request, leases.Resume):
            if self._worker is not None and self._worker.lease is not None:
                raylet.core.queue.permits.resume(self._worker.lease, lambda: answer(Done()))
            else:
                answer(Done())
        elif isinstance(request, leases.GetNodeFacts):
            why = versions.mismatch(request.obsray_version, request.python_version)
            answer(Refused(why) if why else raylet.facts)
        else:
            raylet.objects.ask(
                self._connection, self.hello.job.job_id if self.hello else None, request, answer
            )

    def _told(self, message: Message) -> None:
        core = self._raylet.core
        match message:
            case leases.Hello():
                self._greet(message)
            case leases.RequestLease() if self.hello is not None:
                self._request(self.hello.job, message)
            case leases.WithdrawRequest():
                if (withdrawn := self.requests.pop(message.request, None)) is not None:
                    core.withdraw(withdrawn)
            case leases.SetBacklog():
                if (waiting := self.requests.get(message.request)) is not None:
                    waiting.backlog = message.backlog
            case leases.ReturnLease() | leases.RecallLease() | leases.KillLease():
                if (lease := core.local.leases.get(message.lease)) is not None:
                    self._about_lease(lease, message)
            case leases.Goodbye():
                self._leave(Failure("JOB_ENDED", "its driver has finished"))
            case _:
                if self._worker is None or not self._from_worker(self._worker, message):
                    self._raylet.objects.tell(self._connection, message)

    def _request(self, job: JobConfig, message: leases.RequestLease) -> None:
        try:
            request = TaskRequest(self, job, message)
        except (TypeError, ValueError) as error:
            failure = Failure("RUNTIME_ENV", f"its runtime environment cannot be read: {error}")
            self.send(leases.LeaseFailed(message.request, failure))
            return
        self.requests[message.request] = request
        self._raylet.request_lease(request)

    def _about_lease(
        self, lease: Lease, message: leases.ReturnLease | leases.RecallLease | leases.KillLease
    ) -> None:
        local = self._raylet.local
        if isinstance(message, leases.ReturnLease):
            local.give_back(lease)
            return
        local.recall(lease)
        running = lease.worker.progress.started(lease.number) if lease.worker else 0
        if (
            isinstance(message, leases.KillLease)
            and message.only_call in (0, running)
            and lease.number in local.leases
        ):
            local.terminate(lease, message.failure)

    def _from_worker(self, worker: WorkerProcess, message: Message) -> bool:
        request = worker.lease.request if worker.lease else None
        match message:
            case leases.Printed():
                worker.output.printed(message)
            case leases.Blocked():
                if worker.lease is not None:
                    self._raylet.core.queue.permits.stop_resuming(worker.lease)
                    self._raylet.local.set_blocked(worker.lease, message.blocked)
            case leases.WatchDeadlines():
                worker.watch_deadlines(message.fd)
            case leases.StackAtLimit():
                if worker.timekeeper is not None:
                    worker.timekeeper.stack_came(message.task_id, message.stack)
            case leases.Retire():
                self._raylet.pool.retire(worker, Failure("IDLE", "it had run max_calls tasks"))
            case leases.ActorReady() if isinstance(request, ActorRequest):
                request.ready(worker)
            case leases.ActorEnding() if isinstance(request, ActorRequest):
                self._raylet.pool.exits.expect(worker, message.failure, settings.EXIT_DEADLINE.get())
                request.ends(message)
            case _:
                return False
        return True

    def _greet(self, hello: leases.Hello) -> None:
        raylet = self._raylet
        if self.hello is not None or hello.address.count("@") < 2:
            self._connection.close("its greeting was malformed or repeated")
            return
        if node_of(hello.address) in raylet.core.nodes.dead:
            self._connection.close("its node was declared dead")
            return
        self.hello, self._connection.peer = hello, hello.address
        if node_of(hello.address) != raylet.node_id:
            return
        raylet.residents.add(self)
        if hello.driver:
            raylet.drivers[hello.job.job_id] = self
        elif (worker := raylet.pool.workers.get(name_of(hello.address))) and not worker.address:
            self._worker, worker.stack_fd = worker, hello.stack_fd
            raylet.pool.joined(worker, self._connection, hello.pid)

    def _closed(self) -> None:
        self._raylet.objects.store.drop_client(self._connection)
        if self.hello is not None and self.hello.driver:
            self._leave(
                Failure("DRIVER_DIED", f"the driver (pid {self.hello.pid}) ended without shutting down")
            )
        else:
            self._leave(Failure("OWNER_DIED", "the worker that submitted its task has gone"))

    def _leave(self, failure: Failure) -> None:
        raylet, hello = self._raylet, self.hello
        if self._left or hello is None:
            return
        self._left = True
        raylet.residents.discard(self)
        raylet.core.gcs.forget(self)
        for request in [request for request in self.requests.values() if request.lease is None]:
            raylet.core.withdraw(request)
            request.failed(failure)
        for lease in list(raylet.local.leases.values()):
            if isinstance(lease.request, TaskRequest) and lease.request.client is self:
                raylet.local.terminate(lease, failure)
        if raylet.drivers.get(hello.job.job_id) is self:
            del raylet.drivers[hello.job.job_id]
            raylet.process_gone(name_of(hello.address), failure)
