"""How each of a node's daemons is started. The GCS and the raylet are forked, and share what is imported."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from obsray.base import daemon, ids, leadership, settings, system
from obsray.base.daemon import DaemonConfig
from obsray.runtime.gcs.succession import Replaced
from obsray.runtime.node import fork_server
from obsray.runtime.node.plan import Plan
from obsray.runtime.objects.arena import folder_for
from obsray.runtime.remote import gateway
from obsray.telemetry import recorder, secrets, setup
from obsray.telemetry.catalogue.archive import ARCHIVE
from obsray.telemetry.catalogue.incidents import NOTIFY
from obsray.wire.loop import Loop, crash
from obsray.wire.messages.base import Failure

OnReady = Callable[[str], None]


def fork(
    plan: Plan, role: str, on_parent_death: signal.Signals, keep: Collection[int], body: Callable[[], object]
) -> int:
    """Run `body` in a child whose standard error goes to a file, with none of our descriptors but `keep`."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    code = 1
    try:
        system.signal_when_parent_dies(parent, on_parent_death)
        system.name_process(f"obsray-{role}")
        redirect_output(plan.folder.node(plan.node_id) / f"{role}.err")
        for sock in (*plan.reserved, *plan.private_sockets, plan.http):
            if sock is not None and sock.fileno() not in keep:
                sock.close()
        daemon.end_when_a_thread_fails()
        body()
        recorder.close_journal()
        code = 0
    except Replaced:
        code = leadership.REPLACED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def redirect_output(path: Path) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def _loop_with_signals(handlers: dict[signal.Signals, Callable[[], object]], loop: Loop) -> None:
    """The signals stay blocked in every thread that gRPC starts, and reach the loop through a pipe."""
    woken, _ = system.signal_pipe(handlers)
    loop.watch(
        woken,
        lambda _: [handlers[signal.Signals(number)]() for number in os.read(woken, 64) if number in handlers],
    )
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def run_fork_server(sock: socket.socket) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    threading.excepthook = threading.__excepthook__  # Workers run users' threads.
    fork_server.serve(sock)


def run_fork_server_afresh(sock: socket.socket) -> None:
    """For a supervisor that has loaded gRPC by now, which workers must not have."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sock.set_inheritable(True)
    os.execv(sys.executable, [sys.executable, "-P", "-m", fork_server.__name__, str(sock.fileno())])


def _start_gateway(plan: Plan) -> str:
    """Fork the process that takes the head's port, and return the address at which it expects the GCS.

    Each of the two ends when the other does, so the supervisor restarts them together.
    """
    inner = system.local_socket_address(f"gcs-{ids.random_id()}")

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        gateway.Gateway(listener, inner, plan.folder, plan.node_id, plan.head, plan.token).run()

    def watch() -> None:
        how, _ = system.describe_exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print(f"its gateway {how}", file=sys.stderr, flush=True)
        os._exit(1)

    with gateway.listen(plan.gcs_bind) as listener:
        pid = fork(plan, "gateway", signal.SIGKILL, [], serve)
    threading.Thread(target=watch, daemon=True).start()
    return f"unix-abstract:{inner[1:]}"


def run_gcs(plan: Plan, on_ready: OnReady) -> None:
    from obsray.runtime.gcs.server import GcsServer

    address = _start_gateway(plan) if plan.options.remote_drivers else plan.gcs_bind
    setup.open_daemon_journal(plan.folder, plan.node_id, "gcs")
    loop = Loop()
    _loop_with_signals({signal.SIGTERM: loop.stop}, loop)
    keeper = None
    if plan.options.state:
        from obsray.runtime.gcs.lease_keeper import LeaseKeeper

        keeper = LeaseKeeper(plan.options.state, plan.folder, plan.head, plan.token)
        loop.on_error = lambda: (
            os._exit(leadership.REPLACED) if isinstance(sys.exception(), Replaced) else crash()
        )
    GcsServer(loop, plan.folder, plan.head, plan.succession, keeper).serve(
        address, plan.token, lambda: on_ready(plan.head.address)
    )


def run_standby(plan: Plan, to_supervisor: int, on_ready: OnReady) -> None:
    from obsray.runtime.node import standby

    assert plan.options.state and plan.active and plan.http
    places = (plan.gcs_bind, plan.http)
    won = standby.stand_by(
        plan.options.state, plan.folder, plan.head, plan.active, plan.token, places, on_ready
    )
    os.write(to_supervisor, msgspec.json.encode(won))


def _why_head_stops(plan: Plan) -> Failure:
    """Only SHUTDOWN ends the cluster. Work that is PREEMPTED moves without using a retry or a restart."""
    return {
        "cluster": Failure("SHUTDOWN", "the cluster was shut down"),
        "head": Failure("PREEMPTED", "its head was stopped, and the cluster goes on"),
        "": Failure("NODE_DIED", "it was told to end, or its supervisor died"),
    }[leadership.ending(plan.folder, plan.head)]


def store_folder(plan: Plan) -> tuple[Path, str | None]:
    return folder_for(plan.store_size, Path(settings.SHM_DIR.get()), plan.local_folder)


def run_raylet(plan: Plan, fork_server: socket.socket, on_ready: OnReady) -> None:
    from obsray.runtime.raylet.raylet import Raylet, RayletConfig

    setup.open_daemon_journal(plan.folder, plan.node_id, "raylet", raylet_id=plan.raylet_id)
    secrets.record(os.environ, plan.token)
    folder, warning = store_folder(plan)
    for text in filter(None, (*plan.warnings, warning)):
        recorder.record("node.warning", plan.raylet_id, message=text)
    config = RayletConfig(
        plan.view(),
        plan.gpu_ids,
        plan.folder,
        plan.head,
        plan.token,
        plan.store_size,
        folder,
        plan.spill_folder,
        plan.node_id,
        plan.ports,
    )
    loop = Loop()
    raylet = Raylet(loop, config, fork_server, on_ready)

    def stop() -> None:
        raylet.stop(_why_head_stops(plan) if plan.is_head else Failure("SHUTDOWN", "the node was stopped"))

    _loop_with_signals(
        {
            signal.SIGINT: stop,
            signal.SIGTERM: stop if plan.is_head else raylet.ask_to_drain,
            signal.SIGHUP: lambda: raylet.once_heard(stop),
        },
        loop,
    )
    raylet.run()
    if plan.is_head and raylet.departure.failure.reason == "NODE_DIED":
        print(raylet.departure.failure.message, file=sys.stderr, flush=True)
        recorder.close_journal()
        os._exit(1)  # The supervisor replaces a head's raylet that fails.


def start_afresh(plan: Plan, role: str, last_failure: str | None) -> int:
    """Start a daemon in a new interpreter, and return its process id."""
    options, is_side = plan.options, daemon.kind_of(role) in daemon.SIDE_PROCESSES
    sockets = (
        plan.http if role == "aggregator" else None,
        plan.to_supervisor if role == "aggregator" or is_side else None,
        {"aggregator": plan.to_dashboard, "dashboard": plan.from_aggregator}.get(role),
    )
    http, supervisor, handover = (sock.fileno() if sock else None for sock in sockets)
    keep = [fd for fd in (http, supervisor, handover) if fd is not None]
    config = DaemonConfig(
        str(plan.folder.history), plan.node_id, plan.head, plan.token, http, options.include_dashboard,
        options.ingest_only, options.daemons, role, last_failure, supervisor, handover,
    )  # fmt: skip

    def become() -> None:
        os.dup2(system.file_holding(msgspec.json.encode(config)), 0)
        for fd in keep:
            os.set_inheritable(fd, True)
        if role == "watcher":
            os.environ[NOTIFY.variable] = plan.notify
        if role in ("aggregator", "archiver") and plan.archive:
            os.environ[ARCHIVE.variable] = plan.archive
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})
        os.execv(sys.executable, [sys.executable, "-P", "-m", daemon.module_of(role)])

    # A side process that has stalled would not act on SIGTERM.
    return fork(plan, role, signal.SIGKILL if is_side else signal.SIGTERM, keep, become)
