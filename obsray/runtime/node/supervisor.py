"""The parent of a node's processes. It starts them, restarts those that can be, and leaves none behind.

SIGTERM drains the node, or shuts the cluster down if this is its head. SIGINT stops the node at once.
SIGHUP, like its driver's end, retires a node that a driver started: it stops once a head has heard from it.
`headship.what_ends` has the cases in which the cluster outlives its head.
A node ends with its raylet, but a head whose raylet fails gets a fresh one. A standby has only the process that
waits for the lease, and a fork server, until it takes over.
"""

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Literal

import msgspec

from obsray.base import daemon, hosts, layout, leadership, procfs, settings, system
from obsray.base.backoff import Backoff
from obsray.base.layout import NodeInfo, Process
from obsray.runtime.gcs.succession import Succession
from obsray.runtime.node import daemons, headship, local_disk
from obsray.runtime.node.options import NodeOptions, NodeStartError, Started
from obsray.runtime.node.plan import Plan
from obsray.runtime.node.side_health import SideHealth
from obsray.telemetry import recorder, setup
from obsray.wire.messages.base import Failure
from obsray.wire.messages.cluster import Leave

_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGIO}
_CHECK_SECONDS = 0.5
_READY_SECONDS = 90
_READY_CHECK_SECONDS = 0.02
_EXPORT_SECONDS = 45.0
_RESTART = Backoff(0.05, 10.0)
_STOP_SECONDS = {"raylet": 20.0, "gcs": 10.0, "relay": 20.0, "aggregator": 60.0}


class Supervisor:
    """Knows each of the node's daemons by its role. Its process has one thread, so that it can fork."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pids: dict[str, int] = {}
        self._born: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._last_failure: dict[str, str] = {}
        self._side = SideHealth(plan.inbox)
        self._restart_at: dict[str, float] = {}
        self._raylet_address = ""
        self.raylet_code: int | None = None
        self._stopping = False
        self._retiring = False
        self._ending: Literal["head", "cluster"] = "head" if plan.succession or plan.active else "cluster"
        """What ends when this supervisor stops, if it is a head's."""
        self._raylet_death: Leave | None = None
        """What the GCS has yet to be told."""
        self._raylet_pipe: int | None = None
        """A fresh raylet writes its address here once it takes work."""
        self.replaced = False
        """Another head has the lease, or the cluster that this one stood by for has ended."""
        self._to_fork_server: socket.socket | None = None
        self._won: tuple[int, int] = (-1, -1)
        """The pipe through which a standby says that it has the lease."""

    def start(self) -> NodeInfo:
        plan = self._plan
        if not plan.options.ingest_only:
            self._prepare_runtime()
        if plan.active is None:
            return self._start_work()
        self._won = os.pipe()
        assert plan.http is not None
        self._fork_and_wait(
            "standby",
            signal.SIGKILL,
            [plan.http.fileno()],
            lambda ready: daemons.run_standby(plan, self._won[1], ready),
        )
        return self._publish()

    def _take_over(self) -> None:
        self._plan.take_over(msgspec.json.decode(os.read(self._won[0], 1 << 16), type=Succession))
        self._publish()
        self._start_work()

    def _start_work(self) -> NodeInfo:
        plan = self._plan
        headship.free_the_history(plan)
        if not plan.options.ingest_only:
            self._start_runtime()
        self._start("aggregator" if plan.is_head else "relay")
        for role in (*plan.options.daemons, *plan.exporters):
            self._start(role)
        if plan.archive:
            self._start("archiver")
        if plan.notify:
            self._start("watcher")
        return self._publish()

    def watch(self) -> None:
        """Until the node should stop."""
        plan = self._plan
        self._ending = headship.what_ends(plan, None)
        if plan.succession and signal.SIGINT in signal.sigpending():
            return  # Ctrl-C during the start calls that off, and must not end a cluster that was there before.
        may_retire = not plan.is_head and not plan.options.detached and plan.head.resumable
        while self.raylet_code is None and not self.replaced:
            if plan.options.parent_pid not in (None, os.getppid()):
                if not may_retire:
                    return
                self._retire()
            wait = min([_CHECK_SECONDS, *(when - time.monotonic() for when in self._restart_at.values())])
            if self._raylet_pipe is not None:
                wait = min(wait, _READY_CHECK_SECONDS)
            received = system.await_signal(_SIGNALS, max(wait, 0.0))
            number = received and received.si_signo
            if number == signal.SIGINT or (number == signal.SIGTERM and plan.is_head):
                self._ending = headship.what_ends(plan, received) if plan.is_head else "head"
                return
            if number == signal.SIGTERM:
                os.kill(self._pids["raylet"], signal.SIGTERM)
            if number == signal.SIGHUP and may_retire:
                self._retire()
            self._reap()
            if plan.is_head and plan.head.resumable:
                self._keep_headship()
            self._hear_fresh_raylet()
            self._side.check(self._side_pids(), stopping=False)
            due = {role for role, when in self._restart_at.items() if when <= time.monotonic()}
            for role in due | (self._side.wanted - self._born.keys()):
                self._start(role)
                self._publish()

    def _retire(self) -> None:
        """Only this node knows how its driver's job ended. No other driver may join it meanwhile."""
        if not self._retiring:
            self._retiring, self._raylet_address = True, ""
            self._publish()
            os.kill(self._pids["raylet"], signal.SIGHUP)

    def _keep_headship(self) -> None:
        plan = self._plan
        headship.show_life(plan)
        if plan.active is not None:
            if "standby" not in self._pids and select.select([self._won[0]], [], [], 0)[0]:
                self._restart_at.pop("standby", None)
                self._take_over()
        elif plan.head.shared and "gcs" in self._pids and headship.has_gcs_stalled(plan, self._born["gcs"]):
            self._side.killed_for["gcs"] = "it did not respond for longer than its lease"
            os.kill(self._pids["gcs"], signal.SIGKILL)

    def stop(self) -> None:
        """A head that has been replaced gives its processes no time, since they must not act for the cluster."""
        plan = self._plan
        self._reap()
        self._stopping = True
        if plan.is_head and plan.head.resumable:
            leadership.note_ending(plan.folder, plan.head, self._ending)
        if self._raylet_address:
            self._publish()
        if not self.replaced and plan.active is None:
            self._stop_in_order()
        self._kill_descendants()
        if plan.is_head and self._ending == "head":
            headship.withdraw(plan)  # Only now, so that the successor finds the whole history in the archive.
            headship.leave_note(plan, self.replaced)
        shutil.rmtree(plan.spill_folder, ignore_errors=True)
        local_disk.bring_journals_home(plan.folder, plan.node_id)
        (plan.folder.node(plan.node_id) / "node.json").unlink(missing_ok=True)

    def _stop_in_order(self) -> None:
        """The aggregator or the relay goes last, when nothing more can be written."""
        for role in self._restart_at.keys() & {"gcs", "relay", "aggregator"}:
            self._start(role)
        for role in self._plan.options.daemons:
            self._end(role)
        self._end("raylet", signal.SIGINT)
        self._kill_descendants(spare=[pid for role, pid in self._pids.items() if role != "fork-server"])
        self._end("messenger", signal.SIGKILL)
        if self._raylet_death and self._raylet_address:
            _tell_gcs(self._plan, self._raylet_death, 5)
        self._end("gcs")
        for role in self._side_pids().keys() - {*self._plan.exporters, "archiver"}:
            self._end(role)
        if self._plan.notify and "watcher" in self._restart_at:  # It may owe a message.
            self._start("watcher")
            self._end("watcher")
        self._prepare_archiver()
        self._let_exporters_finish()
        recorder.close_journal()
        self._plan.inbox.shutdown(socket.SHUT_WR)  # This ends `daemon.wait_for_exporters`.
        for role in (*self._plan.exporters, "relay"):
            self._end(role)
        self._end("aggregator")
        self._prepare_archiver()
        self._end("archiver")

    def _prepare_archiver(self) -> None:
        """After this it records nothing more, and its next SIGTERM makes it upload the rest."""
        if "archiver" in self._restart_at:
            self._side.done.discard("archiver")
            self._start("archiver")
        if "archiver" in self._pids.keys() - self._side.done:
            os.kill(self._pids["archiver"], signal.SIGTERM)
            self._wait_while(lambda: "archiver" in self._pids.keys() - self._side.done, _READY_SECONDS)

    def _let_exporters_finish(self) -> None:
        """They deliver while the aggregator stores the last events. One that fails gets one more try."""
        exporters = set(self._plan.exporters)
        for _ in range(2 if exporters else 0):
            for role in self._restart_at.keys() & exporters:
                self._start(role)
            for role in self._pids.keys() & {"aggregator", *exporters}:
                os.kill(self._pids[role], signal.SIGTERM)
            self._wait_while(lambda: self._pids.keys() & exporters - self._side.done, _EXPORT_SECONDS)

    def _side_pids(self) -> dict[str, int]:
        return {
            role: pid for role, pid in self._pids.items() if daemon.kind_of(role) in daemon.SIDE_PROCESSES
        }

    def _prepare_runtime(self) -> None:
        plan = self._plan
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        plan.private_sockets += ours, theirs
        self._fork("fork-server", signal.SIGKILL, [theirs.fileno()], lambda: daemons.run_fork_server(theirs))
        theirs.close()
        # After the fork server has gone its own way, since workers must not have gRPC loaded.
        import obsray.runtime.gcs.server
        import obsray.runtime.raylet.raylet

        if plan.options.state:
            import obsray.runtime.gcs.lease_keeper  # noqa: F401
        gc.freeze()
        self._to_fork_server = ours

    def _start_runtime(self) -> None:
        plan, ours = self._plan, self._to_fork_server
        assert ours is not None
        if plan.is_head:
            self._fork_and_wait("gcs", signal.SIGTERM, [], lambda ready: daemons.run_gcs(plan, ready))
        self._raylet_address = self._fork_and_wait(
            "raylet", signal.SIGINT, [ours.fileno()], lambda ready: daemons.run_raylet(plan, ours, ready)
        )
        ours.close()

    def _start(self, role: str) -> None:
        plan = self._plan
        self._restart_at.pop(role, None)
        if role == "gcs":
            self._fork(role, signal.SIGTERM, [], lambda: daemons.run_gcs(plan, lambda _: None))
        elif role == "standby" and plan.http:
            self._fork(
                role,
                signal.SIGKILL,
                [plan.http.fileno()],
                lambda: daemons.run_standby(plan, self._won[1], lambda _: None),
            )
        elif role == "messenger" and (death := self._raylet_death):
            # In a child, since a process that has used gRPC can no longer fork.
            self._fork(role, signal.SIGKILL, [], lambda: os._exit(not _tell_gcs(plan, death, 60)))
        elif role == "raylet":
            self._replace_raylet()
        else:
            self._pids[role] = daemons.start_afresh(plan, role, self._last_failure.get(role))
            self._born[role] = time.monotonic()

    def _replace_raylet(self) -> None:
        """It does not wait for the raylet, which may itself be waiting for a GCS that has to be restarted."""
        plan = self._plan
        plan.choose_fresh_raylet_id()
        shutil.rmtree(plan.spill_folder, ignore_errors=True)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            plan.private_sockets.append(ours)
            self._fork("fork-server", signal.SIGKILL, [], lambda: daemons.run_fork_server_afresh(theirs))
            plan.private_sockets.remove(ours)
        self._raylet_pipe, pipe = os.pipe()

        def ready(address: str) -> None:
            os.write(pipe, address.encode())

        with ours:
            self._fork("raylet", signal.SIGINT, [], lambda: daemons.run_raylet(plan, ours, ready))
        os.close(pipe)

    def _hear_fresh_raylet(self) -> None:
        if (pipe := self._raylet_pipe) is not None and select.select([pipe], [], [], 0)[0]:
            self._raylet_address = os.read(pipe, 1024).decode() or self._raylet_address
            os.close(pipe)
            self._raylet_pipe = None
            self._publish()

    def _fork(
        self, role: str, on_death: signal.Signals, keep: Collection[int], body: Callable[[], object]
    ) -> None:
        self._pids[role] = daemons.fork(self._plan, role, on_death, keep, body)
        self._born[role] = time.monotonic()

    def _fork_and_wait(
        self,
        role: str,
        on_death: signal.Signals,
        keep: Collection[int],
        body: Callable[[daemons.OnReady], None],
    ) -> str:
        ours, theirs = os.pipe()

        def ready(address: str) -> None:
            os.write(theirs, address.encode())

        self._fork(role, on_death, keep, lambda: body(ready))
        os.close(theirs)
        deadline = time.monotonic() + _READY_SECONDS
        while (
            not (answered := select.select([ours], [], [], _CHECK_SECONDS)[0]) and time.monotonic() < deadline
        ):
            if role == "raylet" and self._plan.is_head and not self._keep_gcs():
                break
        address = os.read(ours, 1024).decode() if answered else ""
        os.close(ours)
        if not address and self._plan.head.shared and self._plan.is_head:
            self._wait_while(lambda: role == "gcs" and role in self._pids, _CHECK_SECONDS)
        if self.replaced:
            raise NodeStartError("another head took over while this one was starting")
        if not address:
            raise NodeStartError(f"the {role} did not start: {self._last_words(role) or 'it gave no answer'}")
        return address

    def _keep_gcs(self) -> bool:
        """While the head's first raylet waits for it. False if there is no point in waiting."""
        self._reap()
        if self._restart_at.get("gcs", float("inf")) <= time.monotonic():
            self._start("gcs")
        return not self.replaced

    def _last_words(self, role: str) -> str:
        with contextlib.suppress(OSError, IndexError):
            path = self._plan.folder.node(self._plan.node_id) / f"{role}.err"
            return path.read_text(errors="replace").splitlines()[-1]
        return ""

    def _publish(self) -> NodeInfo:
        plan, pid = self._plan, os.getpid()
        processes = [
            Process(role, each, plan.raylet_id) for role, each in {"supervisor": pid, **self._pids}.items()
        ]
        node = NodeInfo(
            plan.node_id,
            plan.active or plan.head,
            self._raylet_address,
            pid,
            procfs.birth_of(pid) or 0,
            processes,
            plan.options.detached,
            hosts.here(),
            str(plan.spill_folder),
            plan.raylet_id,
            bool(self._raylet_address) and ("raylet" not in self._pids or self._raylet_pipe is not None),
            self._ending if self._stopping and plan.is_head else "",
            plan.head.address if plan.active else "",
        )
        with contextlib.suppress(OSError):
            layout.write_json(plan.folder.node(plan.node_id) / "node.json", node)
        return node

    def _reap(self) -> bool:
        """False if no child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            for role in [role for role, known in self._pids.items() if known == pid]:
                del self._pids[role]
                self._ended(role, os.waitstatus_to_exitcode(status))

    def _ended(self, role: str, code: int) -> None:
        is_side = daemon.kind_of(role) in daemon.SIDE_PROCESSES
        expected = self._stopping and (not is_side or self.replaced or code in (0, -signal.SIGTERM))
        if role in ("gcs", "standby") and code == leadership.REPLACED:
            self.replaced, self._ending = True, "head"
        elif role == "standby":
            if code:
                self._restart_later(role)
        elif role == "raylet":
            self._raylet_ended(code)
        elif role == "messenger":
            if code == 0:
                self._raylet_death = None
            self._restart_later("messenger" if code else "raylet")
        elif role != "fork-server" and not expected:
            self._restart_later(role)
            self._record_failure(role, code, is_side)
            self._publish()

    def _restart_later(self, role: str) -> None:
        now = time.monotonic()
        self._failures[role] = 1 if now - self._born[role] > _RESTART.longest else self._failures[role] + 1
        self._restart_at[role] = now + _RESTART.delay(self._failures[role])

    def _raylet_ended(self, code: int) -> None:
        """On a head, the GCS is told first and the next raylet starts then, so that it never has two."""
        if code:
            words = f": {self._last_words('raylet')}" if code > 0 else ""
            failure = Failure("NODE_DIED", f"its raylet {system.describe_exit(code)[0]}{words}")
            self._raylet_death = Leave(self._plan.raylet_id, failure)
        if code and self._plan.is_head and self._raylet_address and not self._stopping:
            self._hear_fresh_raylet()
            self._restart_at["messenger"] = time.monotonic()
            self._record_failure("raylet", code, is_side=False)
            self._publish()
        else:
            self.raylet_code = code

    def _record_failure(self, role: str, code: int, is_side: bool) -> None:
        how, attributes = system.describe_exit(code)
        if recorder.journal() is None:
            setup.open_daemon_journal(self._plan.folder, self._plan.node_id, "supervisor")
        if why := self._side.killed_for.pop(role, None):
            how = f"was ended because {why}"
        if is_side:
            self._last_failure[role] = how
            # Its output is not quoted, since a plug-in may have printed credentials.
            output = self._plan.folder.node(self._plan.node_id) / f"{role}.err"
            message = f"the {role} process {how}; its output is in {output}"
            recorder.record("telemetry.part_failed", None, label=role, message=message, attributes=attributes)
        else:
            words = f": {self._last_words(role)}" if code > 0 else ""
            recorder.record(
                "node.daemon_restarted", self._plan.raylet_id,
                message=f"the {role} {how}{words}", attributes={"role": role, **attributes},
            )  # fmt: skip

    def _end(self, role: str, number: signal.Signals = signal.SIGTERM) -> None:
        patience = _STOP_SECONDS.get(role, 30.0) + (settings.EXIT_DEADLINE.get() if role == "raylet" else 0)
        for each, seconds in ((number, patience), (signal.SIGKILL, 10.0)):
            if role in self._pids:
                os.kill(self._pids[role], each)
            self._wait_while(lambda: role in self._pids, seconds)

    def _wait_while(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._reap() and condition() and time.monotonic() < deadline:
            system.await_signal({signal.SIGCHLD, signal.SIGIO}, _CHECK_SECONDS)
            self._side.check(self._side_pids(), stopping=True)

    def _kill_descendants(self, spare: Collection[int] = ()) -> None:
        """Orphans become our children, so killing children until none is left ends every descendant."""
        deadline = time.monotonic() + 10
        while self._reap() and time.monotonic() < deadline:
            doomed = [pid for pid in procfs.children() if pid not in spare]
            if not doomed:
                return
            for pid in doomed:
                os.kill(pid, signal.SIGKILL)
            system.await_signal({signal.SIGCHLD}, 0.1)


def _tell_gcs(plan: Plan, death: Leave, seconds: float) -> bool:
    from obsray.wire.gcs_client import GcsClient, GcsRefused, GcsUnreachable

    with (
        contextlib.suppress(GcsRefused, GcsUnreachable),
        GcsClient(plan.head.address, plan.token, seconds) as gcs,
    ):
        gcs.call(death)
        return True
    return False


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    system.adopt_orphans()
    system.name_process("obsray-node")
    # A shell's descriptors, held open by a daemon, would keep its pipelines from ending.
    os.closerange(3, 256)
    system.raise_descriptor_limit()  # Every daemon and worker inherits it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    supervisor = None
    try:
        plan = Plan(msgspec.json.decode(sys.stdin.buffer.read(), type=NodeOptions))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        supervisor = Supervisor(plan)
        started = Started(
            supervisor.start(), warnings=list(filter(None, (*plan.warnings, daemons.store_folder(plan)[1])))
        )
    except (NodeStartError, OSError, TypeError, ValueError) as error:
        started = Started(error=str(error))
    with contextlib.suppress(OSError):
        os.write(1, b"\0" + msgspec.json.encode(started) + b"\0")
    if supervisor is not None:
        try:
            if started.node is not None:
                daemons.redirect_output(plan.folder.node(plan.node_id) / "supervisor.err")
                supervisor.watch()
        except (NodeStartError, OSError) as error:  # A standby could not take over.
            print(error, file=sys.stderr, flush=True)
            supervisor.raylet_code = 1
        finally:
            supervisor.stop()
    os._exit(
        0 if supervisor is not None and supervisor.raylet_code in (None, 0) and not supervisor.replaced else 1
    )
