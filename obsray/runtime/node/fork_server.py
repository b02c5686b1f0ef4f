"""Forks workers for the raylet, and reports how each one ends.

It has one thread, and has imported the worker's code and nothing of the user's, numpy or gRPC.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from obsray.base import system
from obsray.wire import messages
from obsray.wire.messages.leases import Exited, Spawn, Spawned


def serve(raylet: socket.socket) -> None:
    from obsray.runtime.executor import main as worker_main

    worker_main.preload()
    # Collecting in a worker would otherwise touch, and so copy, every page of these modules.
    gc.freeze()
    woken, waker = system.signal_pipe([signal.SIGCHLD])
    children: dict[int, str] = {}
    with contextlib.suppress(ConnectionError):
        while True:
            ready, _, _ = select.select([raylet.fileno(), woken], [], [])
            if woken in ready:
                os.read(woken, 4096)
                _reap(raylet, children)
            if raylet.fileno() in ready:
                data, fds, _, _ = socket.recv_fds(raylet, 1 << 16, 3)
                if not data:
                    break
                _spawn(raylet, messages.decode(data), fds, children, (raylet.fileno(), woken, waker))
    for pid in children:
        system.kill_group(pid)


def _spawn(
    raylet: socket.socket, spawn: object, fds: list[int], children: dict[int, str], own: tuple[int, ...]
) -> None:
    assert isinstance(spawn, Spawn)
    parent, pid = os.getpid(), 0
    try:
        if not (pid := os.fork()):
            _become_worker(parent, spawn, fds, own)
        children[pid] = spawn.worker_id
    except OSError as error:
        os.write(fds[2], f"could not fork: {error}\n".encode())
    for fd in fds:
        os.close(fd)
    raylet.send(messages.encode(Spawned(spawn.worker_id, pid)))
    if not pid:
        raylet.send(messages.encode(Exited(spawn.worker_id, 1, 0)))


def _reap(raylet: socket.socket, children: dict[int, str]) -> None:
    while children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        # Until it is reaped, its id names its own process group and no other.
        system.kill_group(ended.si_pid)
        _, status, usage = os.wait4(ended.si_pid, 0)
        exited = Exited(children.pop(ended.si_pid), os.waitstatus_to_exitcode(status), usage.ru_maxrss << 10)
        exited.cpu_seconds = round(usage.ru_utime + usage.ru_stime, 4)
        raylet.send(messages.encode(exited))


def _become_worker(parent: int, spawn: Spawn, fds: list[int], own: tuple[int, ...]) -> NoReturn:
    from obsray.runtime.executor import main as worker_main

    try:
        os.setsid()
        system.signal_when_parent_dies(parent, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for target, fd in enumerate(fds):
            os.dup2(fd, target)
        for fd in (*fds, *own):
            os.close(fd)
        config = worker_main.read_config()
        os.environ.update(config.env_vars)
        if spawn.python is not None:
            os.execv(spawn.python, [spawn.python, "-P", "-m", "obsray.runtime.executor.main"])
        worker_main.run(config)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    os._exit(1)


if __name__ == "__main__":
    system.name_process("obsray-fork-server")
    (to_raylet := socket.socket(fileno=int(sys.argv[1]))).set_inheritable(False)
    serve(to_raylet)
