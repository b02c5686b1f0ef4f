"""This node's workers. They are reused within one job, runtime environment and set of GPUs."""

import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from obsray.base import resources, settings, system
from obsray.base.tables import Index
from obsray.runtime.environments import spec
from obsray.runtime.raylet.exits import Exits
from obsray.runtime.raylet.launcher import Launcher
from obsray.runtime.raylet.leases import Lease
from obsray.runtime.raylet.worker_process import WorkerProcess
from obsray.telemetry import metrics, spans
from obsray.wire import call_progress
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Failure, Message, Wait
from obsray.wire.messages.control import Flag
from obsray.wire.messages.leases import (
    NO_PORT,
    ExitActor,
    Exited,
    IsDispensable,
    Retire,
    Spawned,
    WorkerConfig,
)

if TYPE_CHECKING:
    from obsray.runtime.raylet.raylet import Raylet

_IDLE = Failure("IDLE", "it had nothing more to do")
_STARTING = Wait("WORKER_STARTING", "its worker is starting")
_START_TRIES = 3
_PORT_SECONDS = 0.5
_PORT_LOOKS = 10
"""How often a lease looks for a free port while no running task could give it a worker."""
_ANSWER_SECONDS = 1.0
"""An actor that has not begun to exit this long after its job ended is in the middle of a call."""


class WorkerPool:
    """Starts workers for leases, keeps idle ones for reuse, and deals with their deaths.

    Only the raylet's loop touches it.
    """

    def __init__(self, loop: Loop, raylet: "Raylet", launcher: Launcher, kept_idle: int) -> None:
        self.workers: dict[str, WorkerProcess] = {}
        self.exits = Exits(loop, self._lingers)
        self._loop = loop
        self._raylet = raylet
        self._launcher = launcher
        self._kept_idle = kept_idle
        self._progress_table_path = system.path_of_descriptor(call_progress.create_table())
        self._progress_table = call_progress.map_table(self._progress_table_path)
        self._free_slots: list[int] = []
        self._idle: Index[Hashable, WorkerProcess] = Index()
        self._waiting: Index[Hashable, Lease] = Index()
        self._starting: dict[str, tuple[Lease, int, int]] = {}
        self._starting_for: Index[Hashable, WorkerProcess] = Index()
        self._without_port: set[Lease] = set()
        self._kernel_kills = raylet.memory.kernel_kills()
        launcher.on_news, launcher.starting = self._hear, self._starting

    def acquire(self, lease: Lease) -> None:
        key = _key(lease)
        if idle := self._idle.get(key):
            worker = next(reversed(idle))
            self._idle.discard(worker.key, worker)
            self._assign(lease, worker)
            return
        lease.allocated_ns, lease.delay = time.time_ns(), _STARTING
        self._waiting.add(key, lease)
        if self._needs_another(key):
            self._start(key, lease, 1)

    def release(self, lease: Lease) -> None:
        if lease.worker is None:
            self._waiting.discard(_key(lease), lease)
        elif (worker := self.workers.get(lease.worker.worker_id)) is not None:
            worker.lease = None
            self._offer(worker)

    def kill(self, lease: Lease, failure: Failure, grace: float = 0.0) -> None:
        worker = self.workers.get(lease.worker.worker_id) if lease.worker else None
        if worker is not None and grace and not worker.killed:
            self.exits.expect(worker, failure, grace)
        elif worker is not None:
            worker.kill(failure)

    def kill_all(self, failure: Failure, chosen: Callable[[WorkerProcess], bool] = lambda _: True) -> None:
        for worker in filter(chosen, list(self.workers.values())):
            self._idle.discard(worker.key, worker)
            worker.kill(failure)

    def dismiss(self, workers: list[WorkerProcess], why: Failure) -> None:
        """Their job has ended. Those that run nothing end as Python does, and the others are killed."""
        for worker in workers:
            if not worker.address:
                worker.kill(why)
                continue
            if worker.actor_id is None:
                self.retire(worker, why)
            if worker.actor_id is None and worker.progress.busy:
                # Not at once: it may have sent its last result, and not yet have noted that.
                self.exits.expect(worker, why, 0.0)
            else:
                self.exits.expect(worker, why, _ANSWER_SECONDS)
                worker.send(ExitActor())

    def joined(self, worker: WorkerProcess, connection: Connection, pid: int) -> None:
        worker.connection, worker.address = connection, connection.peer
        worker.pid = worker.output.pid = worker.pid or pid
        lease, began, _ = self._end_start(worker)
        worker.record("worker.alive", attributes={"pid": worker.pid})
        spans.record_span("start worker", began, lease.request.trace, {"obsray.worker_id": worker.worker_id})
        histogram = metrics.instrument("obsray_worker_start_seconds")
        histogram.observe((time.time_ns() - began) / 1e9, {"node_id": self._raylet.facts.node_id})
        self._offer(worker)

    def retire(self, worker: WorkerProcess, why: Failure = _IDLE) -> None:
        """It gets no more tasks, and exits once nobody needs what it owns."""
        self._idle.discard(worker.key, worker)
        self.exits.expect(worker, why)
        worker.send(Retire())
        if worker.lease is not None:
            self._raylet.local.recall(worker.lease)

    def idle(self) -> list[WorkerProcess]:
        return [worker for workers in self._idle.values() for worker in workers]

    def trim(self) -> None:
        """Retire idle workers beyond the CPU count, unless they own something: those stay usable."""
        idle = sorted(self.idle(), key=lambda worker: worker.idle_since)
        for worker in idle[: max(0, len(idle) - self._kept_idle)]:
            if time.monotonic() - worker.idle_since > settings.WORKER_IDLE.get():
                self._retire_if_dispensable(worker)

    def _retire_if_dispensable(self, worker: WorkerProcess) -> None:
        since = worker.idle_since = time.monotonic()

        def answered(answer: Message | None) -> None:
            if (
                answer == Flag(True)
                and worker in self._idle.get(worker.key, ())
                and worker.idle_since == since
            ):
                self.retire(worker)

        if worker.connection is not None:
            worker.connection.ask(IsDispensable(), answered)

    def _lingers(self, worker: WorkerProcess) -> None:
        if worker.lease is not None:
            self._raylet.local.free_cpu(worker.lease)

    def _start(self, key: Hashable, lease: Lease, tries: int) -> None:
        slot = self._free_slots.pop() if self._free_slots else len(self.workers)
        progress = call_progress.CallProgress(self._progress_table, slot)
        progress.clear()
        worker = WorkerProcess(self._loop, key, lease, progress, self._raylet.show)
        self.workers[worker.worker_id] = worker
        self._starting[worker.worker_id] = (lease, time.time_ns(), tries)
        self._starting_for.add(key, worker)
        if worker.env:
            attributes = {"runtime_env": spec.digest(worker.env)}
            lease.delay = Wait("RUNTIME_ENV", "its runtime environment is being built", attributes)

        def built(problem: Failure | None) -> None:
            lease.delay = _STARTING
            if worker.worker_id not in self.workers:
                return
            if problem is None:
                late = Failure("WORKER_DIED", "the worker did not start within OBSRAY_WORKER_START_TIMEOUT")
                worker.timer = self._loop.later(
                    settings.WORKER_START_TIMEOUT.get(), lambda: worker.kill(late)
                )
            else:
                self._forget(worker)
                worker.output.close()
                self._start_failed(worker, problem)
                self.exits.gone(worker)

        config = WorkerConfig(
            worker.worker_id, self._raylet.facts, self._raylet.token, worker.job, self._progress_table_path, slot,
            list(lease.allocation.gpus), worker.env,
        )  # fmt: skip
        config.threads = max(1, lease.allocation.amounts.get("CPU", 0) // resources.UNIT)
        self._launcher.launch(worker, config, built)

    def _end_start(self, worker: WorkerProcess) -> tuple[Lease, int, int]:
        if worker.timer is not None:
            worker.timer.cancel()
        self._starting_for.discard(worker.key, worker)
        return self._starting.pop(worker.worker_id)

    def _start_failed(self, worker: WorkerProcess, failure: Failure) -> None:
        _, _, tries = self._end_start(worker)
        if not self._needs_another(worker.key):
            return
        lease = next(iter(self._waiting[worker.key]))
        if failure.reason == "OUT_OF_PORTS":
            for lease in list(self._waiting[worker.key]):
                if lease not in self._without_port:
                    self._without_port.add(lease)
                    self._wait_for_port(lease, failure, _PORT_LOOKS)
        elif tries < _START_TRIES and failure.reason != "RUNTIME_ENV":
            self._start(worker.key, lease, tries + 1)
        else:
            self._waiting.discard(_key(lease), lease)
            if failure.reason != "RUNTIME_ENV":
                failure = replace(failure, message=f"no worker would start: {failure.message}")
            self._raylet.local.worker_unavailable(lease, failure)

    def _wait_for_port(self, lease: Lease, failure: Failure, looks_left: int) -> None:
        """Idle workers give up their ports. Running tasks are waited for, since their workers become idle."""
        key, facts = _key(lease), self._raylet.facts
        lease.delay = Wait("OUT_OF_PORTS", failure.message)
        for worker in self.idle():
            self._retire_if_dispensable(worker)

        def look() -> None:
            busy = any(w.lease and not w.lease.blocked and not w.actor_id for w in self.workers.values())
            if lease not in self._waiting.get(key, ()):
                self._without_port.discard(lease)
                # It may have taken the worker that was started for a later lease.
                others = [each for each in self._waiting.get(key, ()) if each not in self._without_port]
                if len(others) > len(self._starting_for.get(key, ())):
                    self._start(key, others[-1], 1)
            elif self._needs_another(key) and facts.ports.any_free(facts.host):
                self._without_port.discard(lease)
                self._start(key, lease, 1)
            elif busy or looks_left or self._starting_for.get(key):
                self._wait_for_port(lease, failure, _PORT_LOOKS if busy else max(0, looks_left - 1))
            else:
                self._without_port.discard(lease)
                self._waiting.discard(key, lease)
                message = f"no worker would start: {failure.message}"
                self._raylet.core.no_port_for(lease, replace(failure, message=message))
                self._loop.once(_PORT_SECONDS, self._look_for_freed_port)

        self._loop.later(_PORT_SECONDS, look)

    def _look_for_freed_port(self) -> None:
        """A driver, or another program, may give one up."""
        core, facts = self._raylet.core, self._raylet.facts
        if core.view.out_of_ports and not facts.ports.any_free(facts.host):
            self._loop.once(_PORT_SECONDS, self._look_for_freed_port)
        else:
            core.note_ports(used_up=False)

    def _needs_another(self, key: Hashable) -> bool:
        return len(self._starting_for.get(key, ())) < len(self._waiting.get(key, ()))

    def _offer(self, worker: WorkerProcess) -> None:
        if worker.killed or worker.retiring:
            return
        if waiting := self._waiting.get(worker.key):
            lease = next(iter(waiting))
            self._waiting.discard(_key(lease), lease)
            self._assign(lease, worker)
        elif worker.actor_id is not None:
            self.retire(worker)
        else:
            worker.idle_since = time.monotonic()
            self._idle.add(worker.key, worker)

    def _assign(self, lease: Lease, worker: WorkerProcess) -> None:
        worker.lease, worker.label = lease, lease.request.label
        self._raylet.local.worker_ready(lease, worker)

    def _forget(self, worker: WorkerProcess) -> None:
        self._idle.discard(worker.key, worker)
        del self.workers[worker.worker_id]
        self._free_slots.append(worker.progress.slot)

    def _hear(self, news: Spawned | Exited | None) -> None:
        if news is None:
            # Its workers die with it, and nobody is left to say how.
            self._raylet.stop(Failure("NODE_DIED", "the fork server died"))
            for worker in list(self.workers.values()):
                self._remove_dead(worker, Exited(worker.worker_id, -9, 0))
        elif (known := self.workers.get(news.worker_id)) is None:
            return
        elif isinstance(news, Exited):
            self._remove_dead(known, news)
        else:
            known.pid = known.output.pid = news.pid
            if known.killed and news.pid:
                system.kill_group(news.pid)

    def _remove_dead(self, worker: WorkerProcess, exited: Exited) -> None:
        self._forget(worker)
        if worker.connection is not None:
            worker.connection.read_pending()
            worker.connection.close()
        worker.output.close()
        if worker.timer is not None:
            worker.timer.cancel()
        by_kernel = exited.code == -9 and not worker.killed and self._kernel_killed_another()
        if exited.code == NO_PORT and not worker.address:
            failure = Failure("OUT_OF_PORTS", self._raylet.facts.ports.used_up())  # It was never alive.
        else:
            failure = worker.record_death(exited, by_kernel)
        self._launcher.release(worker)
        if worker.worker_id in self._starting:
            self._start_failed(worker, failure)
        else:
            self._raylet.core.note_ports(used_up=False)
            if worker.lease is not None:
                self._raylet.local.worker_died(worker.lease, failure)
            self._raylet.process_gone(worker.worker_id, failure)
        self.exits.gone(worker)

    def _kernel_killed_another(self) -> bool:
        before, self._kernel_kills = self._kernel_kills, self._raylet.memory.kernel_kills()
        return self._kernel_kills > before


def _key(lease: Lease) -> Hashable:
    """An actor gets a process of its own."""
    request = lease.request
    if request.actor_id is not None:
        return lease.number
    return (
        request.job.job_id,
        request.job.detached_actor,
        spec.digest(request.env),
        tuple(lease.allocation.gpus),
    )
