"""The raylet as a process: its parts, the timers that drive them, and its reports to the GCS."""

import contextlib
import queue
import random
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from obsray.base import formatting, layout, procfs, resources, settings, versions
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.objects.arena import Arena
from obsray.runtime.objects.bulk import Upload
from obsray.runtime.objects.service import StoreService
from obsray.runtime.raylet.client import Client, TaskRequest
from obsray.runtime.raylet.core import RayletCore
from obsray.runtime.raylet.departure import Departure
from obsray.runtime.raylet.gauges import Gauges
from obsray.runtime.raylet.gcs_link import GcsLink
from obsray.runtime.raylet.launcher import Launcher
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.runtime.raylet.memory_monitor import MemoryMonitor
from obsray.runtime.raylet.other_raylets import OtherRaylets
from obsray.runtime.raylet.usage import Subject, Usage
from obsray.runtime.raylet.worker_pool import WorkerPool
from obsray.telemetry import recorder
from obsray.telemetry.records import UsageRecord
from obsray.wire import messages
from obsray.wire.connection import Connection
from obsray.wire.endpoint import BULK, Endpoint, name_of
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.wire.loop import Loop
from obsray.wire.messages import cluster, control, leases
from obsray.wire.messages.base import Ask, Failure, Holder, JobConfig, Message, NodeView
from obsray.wire.ports import Ports
from obsray.wire.requests import answer_to

_HEARTBEAT_SECONDS = 1.0
_REPORT_SECONDS = 0.05
_RETRY_SECONDS = 0.1
_MEMORY_SECONDS = 0.25
_PING_AFTER_SECONDS = 5.0
_PINGS_BEFORE_WARNING = 10
_WAIT_FOR_DRIVERS_HEAD = 60.0
_EXIT_SECONDS_AT_STOP = 5.0
_SHORT_QUEUE = 32
_SECONDS_A_LINE = 0.002
"""A longer queue is listed less often, so that listing it takes a fixed share of the time."""


def _exit_seconds() -> float:
    """How long a node that stops waits for workers that are ending. Whoever stops it waits too."""
    return settings.EXIT_DEADLINE.get() + 1 if settings.EXIT_DEADLINE.is_set() else _EXIT_SECONDS_AT_STOP


def _patience(head: HeadInfo) -> float:
    """How long a node waits for its head. Only a cluster that can be resumed is worth waiting out a reboot for."""
    return (
        settings.GCS_TIMEOUT.get()
        if head.resumable or settings.GCS_TIMEOUT.is_set()
        else _WAIT_FOR_DRIVERS_HEAD
    )


class RayletConfig(NamedTuple):
    """What a raylet is started with."""

    view: NodeView
    gpu_ids: list[str]
    folder: ClusterFolder
    head: HeadInfo
    token: str
    store_size: int
    store_folder: Path
    spill_folder: Path
    folder_id: str
    ports: Ports


class Raylet:
    """Joins the scheduler, the workers and the store to their sockets and timers. Only the raylet's loop touches it."""

    now = staticmethod(time.monotonic)

    def __init__(
        self, loop: Loop, config: RayletConfig, fork_server: socket.socket, on_ready: Callable[[str], None]
    ) -> None:
        self.node_id = config.view.node_id
        self.token = config.token
        self.memory = procfs.Memory()
        self._memory_used = self.memory.used()
        self.residents: set[Client] = set()
        self.drivers: dict[str, Client] = {}
        self.departure = Departure(self, _exit_seconds())
        self._loop = loop
        self._config = config
        self._on_ready: Callable[[str], None] | None = on_ready
        self._backlog: list[control.Backlog] = []
        self._backlog_at = 0.0
        self._processes: list[layout.Process] = []
        self._pings = 0
        self._patience = _patience(config.head)
        endpoint = Endpoint(loop, config.token, self.node_id, self.node_id)
        endpoint.listen(config.view.host, self._accept, config.ports)
        arena = Arena(loop, config.store_size, config.store_folder, config.spill_folder)
        self.facts = leases.NodeFacts(
            self.node_id, config.view.host, endpoint.address, str(config.folder.history), config.head,
            arena.path, config.store_size, config.folder_id, config.ports,
        )  # fmt: skip
        self._link = GcsLink(loop, config.head, self._session_opened, self._hear, self._head_changed)
        self.send_to_gcs = self._link.send
        kv = GcsKeyValue(self._ask_gcs_from_thread, RUNTIME_ENV_NAMESPACE)
        self._launcher = Launcher(loop, fork_server, config.folder.node(config.folder_id), kv)
        self.pool = WorkerPool(
            loop, self, self._launcher, max(1, config.view.total.get("CPU", 0) // resources.UNIT)
        )
        view = replace(config.view, address=endpoint.address)
        self.core = RayletCore(view, config.gpu_ids, self.pool, self, random.Random())
        self.local: LocalTaskManager = self.core.local
        self._peers = OtherRaylets(self.node_id, endpoint, self.core.nodes)
        self.objects = StoreService(loop, arena, config.store_size, self._peers)
        self._reported = b""
        self._monitor = MemoryMonitor(self.node_id, self.memory, self.pool, Path(arena.path))
        self._gauges = Gauges(self.core, self.pool, self.objects.store)
        self._usage = Usage(self.node_id, config.gpu_ids)

    def run(self) -> None:
        self._link.start(self.token, self._config.folder, follow=not self.core.view.head)
        self._loop.every(_HEARTBEAT_SECONDS, self._heartbeat)
        self._loop.every(_MEMORY_SECONDS, self._monitor.check)
        self._loop.run()
        self._launcher.close()

    def request_lease(self, request: TaskRequest) -> None:
        if self.departure.phase in ("SERVING", "DRAINING"):
            self.core.submit(request)
        else:
            request.failed(Failure("DRAINED", "the node is leaving"))

    def schedule_soon(self) -> None:
        self._loop.once(0, self._schedule)

    def report(self, opening: bool = False, only_news: bool = False, whole: bool = False) -> None:
        if self._link.trouble and not opening:
            return  # The GCS reads nothing until its database is back, so reports would pile up there.
        self.core.refresh_view()
        backlog, queue = None, self.core.queue
        if opening or whole or self.now() - self._backlog_at >= (len(queue) - _SHORT_QUEUE) * _SECONDS_A_LINE:
            backlog = self._backlog = list(queue.backlog())
            self._backlog_at = self.now()
        remaining = self.remaining(idle_too=False)
        starting = any(not worker.address for worker in self.pool.workers.values())
        idle = not (remaining or starting or self.core.resources.reservations or self.objects.kept_here())
        with contextlib.suppress(OSError):
            node = self._config.folder.node_info(self._config.folder_id)
            self._processes = node.processes if node else []
        report = cluster.Report(self.core.view, backlog, idle, self._processes, remaining[:20])
        report.memory = (self._memory_used, self.memory.limit)
        if opening:
            report.holdings = self.core.holdings(
                sorted({*self.drivers, *(worker.job.job_id for worker in self.pool.workers.values())})
            )
        before, self._reported = self._reported, messages.encode(report)
        if not (only_news and self._reported == before):
            self._link.send(report)

    def show(self, job: JobConfig, output: leases.Output) -> None:
        if not job.log_to_driver:
            return
        if job.driver_node != self.node_id:
            self._link.send(Ask(0, messages.raw(cluster.ToDriver(job.job_id, output))))
        elif (driver := self.drivers.get(job.job_id)) is not None:
            driver.show(output)

    def process_gone(self, worker_id: str, failure: Failure) -> None:
        self.objects.orphans.process_gone(worker_id)
        self.objects.store.owner_gone(
            worker_id=worker_id, reason="JOB_ENDED" if failure.reason == "JOB_ENDED" else "OWNER_DIED"
        )
        if self.departure.phase in ("SERVING", "DRAINING") or failure.reason == "DRIVER_DIED":
            self.core.gcs.ask(cluster.ProcessGone(worker_id, failure))
        self._depart_soon()

    def node_died(self, view: NodeView) -> None:
        failure = view.death or Failure("NODE_DIED", "the node died")
        if view.node_id == self.node_id:
            self.departure.stop(failure, tell_gcs=False)
            self._depart_soon()
            return
        for resident in self.residents:
            resident.send(leases.NodeDied(view.node_id, failure))
        self._peers.forget(view.node_id)
        self.objects.store.owner_gone(node_id=view.node_id)

    def drain_began(self, view: NodeView) -> None:
        self.departure.drain(view.drain_seconds)
        self._depart_soon()

    def ask_to_drain(self) -> None:
        """On SIGTERM. The node leaves by the deadline even if the GCS never answers."""
        self.core.gcs.ask(control.DrainNode(self.node_id, "SIGTERM"))

        def go_ahead() -> None:
            if self.departure.phase == "SERVING":
                self.drain_began(replace(self.core.view, drain_seconds=settings.DRAIN_DEADLINE.get()))

        self._loop.later(_PING_AFTER_SECONDS, go_ahead)

    def stop(self, failure: Failure) -> None:
        self.departure.stop(failure)
        self._depart_soon()

    def once_heard(self, then: Callable[[], None]) -> None:
        """When a GCS has had every request so far. It takes them in order, so the answer to one more shows that."""
        self.core.gcs.ask(control.GetHead(versions.OBSRAY, versions.PYTHON), lambda _: then())

    def remaining(self, idle_too: bool = True) -> list[Holder]:
        found = [Holder("job", job_id, f"the driver of job {job_id}") for job_id in self.drivers]
        for worker in self.pool.workers.values():
            if worker.actor_id is not None:
                found.append(Holder("actor", worker.actor_id, f"actor {worker.label}"))
            elif worker.lease is not None:
                task = worker.progress.last_task if worker.progress.busy else None
                found.append(
                    Holder("task", task[0], worker.label)
                    if task
                    else Holder("worker", worker.worker_id, worker.label)
                )
            elif idle_too or worker.retiring:
                found.append(
                    Holder("worker", worker.worker_id, f"worker {worker.pid}, which owns objects or tasks")
                )
        return found

    def retire_idle_workers(self) -> None:
        for worker in self.pool.idle():
            self.pool.retire(worker, Failure("DRAINED", "its node is draining"))

    def hand_over_objects(self) -> bool:
        self.objects.hand_over(
            [node_id for node_id in self._peers.others() if self.core.nodes.live[node_id].state == "ALIVE"]
        )
        return not self.objects.kept_here()

    def stop_workers(self, failure: Failure) -> bool:
        patient = failure.reason in ("SHUTDOWN", "DRAINED") and self.departure.has_time_for_exits()
        self.pool.kill_all(failure, lambda worker: not (patient and self.pool.exits.is_due(worker)))
        self.core.terminate_all(
            failure, lambda request: request.lease is None or request.lease.worker is None
        )
        return not any(worker.pid for worker in self.pool.workers.values())

    def leave(self, failure: Failure, remaining: list[Holder], then: Callable[[], None]) -> None:
        self.core.gcs.ask(cluster.Leave(self.node_id, failure, remaining[:20]), lambda _: then())

    def exit(self, failure: Failure) -> None:
        for driver in self.drivers.values():
            driver.send(leases.NodeDied(self.node_id, failure))
        self._loop.stop()

    def _accept(self, connection: Connection, channel: int) -> None:
        if channel == BULK:
            Upload(self._loop, connection, self.objects.lender)
        else:
            Client(self, connection)

    def _schedule(self) -> None:
        if self.core.schedule():
            self._loop.once(_RETRY_SECONDS, self.schedule_soon)
        self._loop.once(_REPORT_SECONDS, self.report)

    def _depart_soon(self) -> None:
        if self.departure.phase != "SERVING":
            self._loop.once(0, self._depart)

    def _depart(self) -> None:
        self.departure.step()
        self._loop.once(_RETRY_SECONDS, self._depart_soon)

    def _heartbeat(self) -> None:
        # The head is never declared dead, so without news it need not wake the GCS.
        self.report(only_news=self.core.view.head)
        self.pool.trim()
        self.objects.trim()
        self.objects.views.look()
        self.objects.orphans.sweep()
        self._memory_used = self._monitor.used or self._memory_used
        self._gauges.update(self._backlog, self._monitor.used, self.memory.limit)
        self._look_at_usage()
        self._link.check()
        silence = time.monotonic() - self._link.heard_at
        if silence > self._patience + _PING_AFTER_SECONDS and self._pings > _PING_AFTER_SECONDS:
            self.departure.stop(
                Failure("HEARTBEAT_LOST", f"the GCS has been silent for {formatting.seconds(silence)}"),
                tell_gcs=False,
            )
            self._depart_soon()
        elif silence > _PING_AFTER_SECONDS:
            self._pings += 1
            if self._pings == _PINGS_BEFORE_WARNING:
                self._warn_of_absent_head(silence)
            self._link.send(Ask(0, messages.raw(control.GetHead(versions.OBSRAY, versions.PYTHON))))
        else:
            self._pings = 0

    def _warn_of_absent_head(self, silence: float) -> None:
        text = (
            f"the head at {self._link.head.address} has been silent for {formatting.seconds(silence)}. Running work "
            f"goes on, and new actors and jobs wait. This node ends after {formatting.seconds(self._patience)}"
        )
        if self._link.head.resumable and not self._link.head.shared:
            text += ", unless `obsray start --head --resume` has carried the cluster on"
        recorder.record("node.warning", self.node_id, message=text)
        for driver in self.drivers.values():
            driver.show(leases.warning(text))

    def _head_changed(self, head: HeadInfo) -> None:
        """The node's other processes read the file when they need the head."""
        self.facts.head = head
        with contextlib.suppress(OSError):
            layout.write_json(self._config.folder.node(self._config.folder_id) / "head.json", head)

    def _look_at_usage(self) -> None:
        drivers = [driver.hello for driver in self.drivers.values() if driver.hello]
        self._usage.look(
            [
                *(worker.usage_subject() for worker in self.pool.workers.values() if worker.address),
                *(
                    Subject(UsageRecord(0, it.pid, "driver", it.job.job_id, name_of(it.address)))
                    for it in drivers
                ),
                *(Subject(UsageRecord(0, daemon.pid, daemon.role)) for daemon in self._processes),
            ]
        )

    def _session_opened(self) -> None:
        self.report(opening=True)
        self.core.gcs.send_again()

    def _hear(self, message: Message) -> None:
        if isinstance(message, cluster.StartActor) and self.departure.phase not in ("SERVING", "DRAINING"):
            return
        self.core.hear(message)
        match message:
            case cluster.Welcome() if self._on_ready is not None:
                self._on_ready(self.facts.raylet_address)
                self._on_ready = None
                self._gauges.update(self._backlog, self.memory.used(), self.memory.limit)
            case cluster.EndJob():
                self._end_job(message)
            case cluster.ToDriver() if message.job_id in self.drivers:
                self.drivers[message.job_id].show(message.output)
            case Ask() if isinstance(request := messages.decode(message.body), control.GetStack):
                self._find_stack(request.worker_id, message.number)
            case Ask() if isinstance(request := messages.decode(message.body), control.CancelTasks):
                self._ask_owner(request, message.number)

    def _end_job(self, message: cluster.EndJob) -> None:
        def belongs(job: JobConfig) -> bool:
            return job.job_id == message.job_id and job.detached_actor is None

        if message.failure.cancelled_by is not None and (driver := self.drivers.get(message.job_id)):
            driver.send(leases.JobCancelled(message.failure))
        for worker in list(self.pool.workers.values()):
            if worker.job.job_id == message.job_id:
                if worker.connection is not None:
                    worker.connection.read_pending()
                worker.output.drain()
        workers = [worker for worker in self.pool.workers.values() if belongs(worker.job)]
        if message.failure.reason == "JOB_ENDED":
            self.pool.dismiss(workers, message.failure)
        else:
            self.pool.kill_all(message.failure, lambda worker: belongs(worker.job))
        # What they print as they end is still the driver's to show.
        self.pool.exits.when_gone(
            {worker for worker in workers if not worker.killed},
            lambda: self.core.gcs.ask(cluster.JobCleared(message.job_id)),
        )

    def _find_stack(self, worker_id: str, number: int) -> None:
        """The GCS asks every node, and only the one that has the worker answers."""
        if (worker := self.pool.workers.get(worker_id)) is not None and worker.address:
            worker.dump_stack(lambda text: self._link.send(answer_to(number, control.Stack(text))))

    def _ask_owner(self, request: control.CancelTasks, number: int) -> None:
        """As with stacks, only the node that has the owner answers. If the owner dies, its tasks end anyway."""
        for client in self.residents:
            if client.hello is not None and name_of(client.hello.address) == request.owner:
                client.ask(
                    request,
                    lambda answer: self._link.send(answer_to(number, answer or control.TasksCancelled())),
                )

    def _ask_gcs_from_thread(self, request: Message) -> Message:
        answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._loop.soon(self.core.gcs.ask, request, answers.put)
        return answers.get()
