"""Starting and stopping a node from outside: a driver, a command or a test."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from obsray.base import addresses, daemon, layout, settings, system, terminal
from obsray.base.layout import ClusterFolder, NodeInfo
from obsray.runtime.gcs import state_url
from obsray.runtime.node.options import NodeOptions, NodeStartError, Started

__all__ = ["NodeOptions", "NodeStartError", "find_token", "start_node", "stop_node", "wait_for_node"]

_START_SECONDS = 120.0
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[3])
_BOOT = (
    "import os, sys; os.setsid(); sys.path.append(sys.argv[1]); "
    "from obsray.runtime.node.supervisor import main; main()"
)
"""It makes its own session, since `posix_spawn` cannot in conda-forge's Pythons."""


def warn(text: str) -> None:
    print(f"obsray: {terminal.safe(text, lines=True)}", file=sys.stderr, flush=True)


def nodes_at(address: str) -> list[NodeInfo]:
    """This home's running nodes of the cluster at `address`, the head first."""
    running = layout.running_nodes()
    head = addresses.head_at(address, (node.head for node in running))
    nodes = [node for node in running if head and node.head.cluster_id == head.cluster_id]
    return sorted(nodes, key=lambda node: (-node.head.epoch, node.node_id != node.head.node_id))


def node_for_driver(address: str) -> NodeInfo | None:
    """A driver ends with its node. So one that names several heads, and means to outlive each, avoids their nodes."""
    nodes = [node for node in nodes_at(address) if node.raylet_address]
    if len(addresses.split(address)) > 1 and any(node.head.shared for node in nodes):
        nodes = [node for node in nodes if node.node_id != node.head.node_id]
    return once_ready(nodes[0]) if nodes else None


def host_of_nodes(address: str) -> str | None:
    """The address of this machine that its nodes of that cluster have."""
    own = ((node.standby or node.raylet_address).rpartition("@")[2] for node in nodes_at(address))
    return next((place[0] for place in map(addresses.host_and_port, own) if place), None)


def once_ready(node: NodeInfo) -> NodeInfo:
    """The node as it is when it takes work again, if it is a head that is replacing its raylet."""
    deadline = time.monotonic() + _START_SECONDS
    while node.replacing_raylet and not node.ending and node.is_running() and time.monotonic() < deadline:
        time.sleep(0.02)
        node = folder_of(node).node_info(node.node_id) or node
    return node


def folder_of(node: NodeInfo) -> ClusterFolder:
    return ClusterFolder(layout.home() / node.head.cluster_id)


def find_token(address: str) -> str | None:
    return settings.TOKEN.get() or next((folder_of(node).token() for node in nodes_at(address)), None)


def start_node(options: NodeOptions, meanwhile: Callable[[], None] | None = None) -> NodeInfo:
    """Returns once the node takes work. Its supervisor is a child of this process, in a session of its own."""
    if options.address is not None:
        address = addresses.joinable(options.address)
        options = msgspec.structs.replace(
            options, address=address, token=options.token or find_token(address)
        )
    if options.state:
        options = msgspec.structs.replace(options, state=state_url.completed(options.state, os.environ))
    environment = state_url.without_password(os.environ, options.state)
    request = system.file_holding(msgspec.json.encode(options))
    ours, theirs = os.pipe()
    actions = [
        (os.POSIX_SPAWN_DUP2, request, 0),
        (os.POSIX_SPAWN_DUP2, theirs, 1),
        (os.POSIX_SPAWN_DUP2, theirs, 2),
    ]
    try:
        # -P keeps a script's folder, which may hold a `random.py`, off the daemons' path.
        command = [sys.executable, "-P", "-c", _BOOT, _PACKAGE_PARENT, "obsray-node"]
        pid = os.posix_spawn(sys.executable, command, environment, file_actions=actions, setsigmask=())
    finally:
        os.close(request)
        os.close(theirs)
    try:
        if meanwhile is not None:
            meanwhile()
        started = _read_answer(ours)
        if started.node is None:
            raise NodeStartError(started.error)
    except BaseException:
        os.kill(pid, signal.SIGINT)
        os.waitpid(pid, 0)
        raise
    finally:
        os.close(ours)
    for text in started.warnings:
        warn(text)
    return started.node


def _read_answer(fd: int) -> Started:
    output, deadline = b"", time.monotonic() + _START_SECONDS
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    while poll.poll(max(0.0, deadline - time.monotonic()) * 1000) and (data := os.read(fd, 1 << 16)):
        output += data
        if output.endswith(b"\0"):
            return msgspec.json.decode(output.split(b"\0")[-2], type=Started)
    return Started(error=f"the node did not start: {output.decode(errors='replace') or 'it gave no answer'}")


def signal_node(node: NodeInfo, number: signal.Signals) -> None:
    if node.is_running():
        with contextlib.suppress(ProcessLookupError):
            os.kill(node.supervisor_pid, number)


def wait_for_node(node: NodeInfo, timeout: float | None = None) -> bool:
    """Wait for every process of the node to end. False if the time ran out."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    began = time.monotonic()
    while node.is_running():
        if time.monotonic() > deadline:
            return False
        time.sleep(min(0.2, 0.002 + (time.monotonic() - began) / 50))
    with contextlib.suppress(ChildProcessError):
        os.waitpid(node.supervisor_pid, 0)
    return True


def retire_node(node: NodeInfo) -> None:
    """Leave a driver's own node to wait for a head, report how the job ended, and then stop by itself."""
    signal_node(node, signal.SIGHUP)
    warn(
        f"no head has heard that this job has ended. Its node (pid {node.supervisor_pid}) stays to tell the next "
        "head, and then stops"
    )
    if threading.main_thread().is_alive():  # Otherwise the program is ending, and leaves no zombie.
        threading.Thread(target=wait_for_node, args=(node,), name="obsray-retired", daemon=True).start()


def stop_node(node: NodeInfo, folder: ClusterFolder | None = None) -> None:
    """Stop it now, without a drain, and pass on its last words. The supervisor bounds each step itself."""
    signal_node(node, signal.SIGINT)
    if not wait_for_node(node, _START_SECONDS + settings.EXIT_DEADLINE.get()):
        signal_node(node, signal.SIGKILL)
        wait_for_node(node)
    note = (folder or folder_of(node)).node(node.node_id) / daemon.EXIT_NOTE
    with contextlib.suppress(OSError):
        for line in note.read_text().splitlines():
            warn(line.removeprefix("obsray: "))
        note.unlink()
