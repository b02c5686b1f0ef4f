"""The calls that only Linux has: signals, prctl, memory files, epoll, eventfd and the state of sockets.

A port to another system starts here, in `procfs.py` and in `consumption.py`.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import resource
import select
import signal
import socket
import struct
import termios
from collections.abc import Iterable
from pathlib import Path

from obsray.base import procfs

_TCP_INFO, _ESTABLISHED = struct.Struct("BxBB52xI"), 1
POPULATE_PAGES, REMOVE_PAGES = 23, mmap.MADV_REMOVE
"""For `madvise`. The first is MADV_POPULATE_WRITE, from Linux 5.14."""
SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
PEER_HUNG_UP = select.POLLRDHUP
SPARE_SIGNAL = signal.SIGRTMIN + 3
SECOND_SPARE_SIGNAL = signal.SIGRTMIN + 4
Poller = select.epoll

libc = ctypes.PyDLL(None)
"""Its calls keep the GIL. Giving the GIL up for a system call that cannot block would cost many times the call."""
libc.eventfd_write.argtypes = (ctypes.c_int, ctypes.c_uint64)
_libc_with_errno = ctypes.CDLL(None, use_errno=True)

_M_ARENA_MAX = -8
_EPOLL_CTL_MOD = 3
_epoll_event = struct.Struct("4I").pack
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36


def path_of_descriptor(fd: int, pid: int | None = None) -> str:
    """A path by which another process can open the file behind a descriptor, even a file that has no name."""
    return f"/proc/{os.getpid() if pid is None else pid}/fd/{fd}"


def local_socket_address(name: str) -> str:
    """An abstract Unix socket, which leaves no file behind and has no path to grow too long."""
    return f"\0obsray-{name}"


def change_events(poller: int, fd: ctypes.c_int, events: int) -> bool:
    """As `Poller.modify`, but it keeps the GIL. So another thread can call it off, by setting `fd` to -1."""
    # The descriptor stands twice, since only x86 has no padding before it.
    number = max(fd.value, 0)
    return not libc.epoll_ctl(poller, _EPOLL_CTL_MOD, fd, _epoll_event(events, number, number, 0))


class Wakeup:
    """A descriptor that is readable from a call of `wake` until a call of `clear`.

    Any thread may call `wake`, also after `close`. It runs no Python code, so a signal's handler cannot cut it in two.
    """

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._open_fd = ctypes.c_int(self.fd)
        self.wake = functools.partial(libc.eventfd_write, self._open_fd, 1)
        self.clear = functools.partial(libc.eventfd_read, self._open_fd, (ctypes.c_uint64 * 1)())

    def close(self) -> None:
        fd, self._open_fd.value = self._open_fd.value, -1
        if fd >= 0:
            os.close(fd)


def signal_pipe(numbers: Iterable[int]) -> tuple[int, int]:
    """Have each of these signals only write its number to a pipe. Returns the ends to read and to write."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reader, writer


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and what one has freed is then of no use to the others."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def await_signal(blocked: Iterable[int], seconds: float) -> signal.struct_siginfo | None:
    """Like `signal.sigtimedwait`, which makes a signal up if the process was stopped until after the timeout."""
    wanted = (ctypes.c_ulong * 16)(sum(1 << (number - 1) for number in set(blocked)))
    info, timeout = (ctypes.c_int * 32)(), (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    if _libc_with_errno.sigtimedwait(wanted, info, timeout) < 0:
        return None
    number, error, code, _, pid, uid, status = info[:7]
    return signal.struct_siginfo((number, code, error, pid, uid, status, 0))


def give_back_freed_memory() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _prctl(option: int, argument: object) -> None:
    libc.prctl(option, argument, 0, 0, 0)


def signal_when_parent_dies(parent: int, number: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    """What `top` and `ps -e` show."""
    _prctl(_PR_SET_NAME, name.encode()[:15])


def replace_in_title(old: str, new: str) -> None:
    """Overwrite a text in this process's arguments, which every user of the machine can list."""
    start, end = map(int, procfs.stat_fields(os.getpid())[45:47])
    before, after = os.fsencode(old), os.fsencode(new)
    title = ctypes.string_at(start, end - start).replace(before, after[: len(before)].ljust(len(before)))
    ctypes.memmove(start, title, len(title))


def is_machine_going_down(sender: int) -> bool:
    """Whether a SIGTERM came from the machine's first process, as it does before a reboot."""
    return sender == 1 and procfs.name_of(1).startswith(("systemd", "init"))


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def describe_exit(code: int) -> tuple[str, dict[str, object]]:
    """In words, and as an event's attributes. A negative code is a signal."""
    if code < 0:
        return f"was killed by {signal_name(-code)}", {"signal": signal_name(-code)}
    return f"exited with code {code}", {"exit_code": code}


def raise_descriptor_limit() -> None:
    """Let this process open as many files and sockets as its hard limit allows."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The kernel refuses if its own ceiling was lowered after the hard limit was set.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def check_descriptors(count: int) -> None:
    """Raises `OSError` unless this process could open so many more."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.dup(2))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def memory_file(name: str) -> int:
    """A descriptor of an empty file in memory. It is closed on exec, and `name` only shows in /proc.

    Python's own `os.memfd_create` is missing from builds made against an old C library, as conda-forge's are.
    """
    fd: int = _libc_with_errno.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def file_holding(content: bytes) -> int:
    """A descriptor from which a child can read `content`, however long it is."""
    fd = memory_file("obsray-config")
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


_OWN_FRAMES = (
    f'  File "{Path(__file__).parents[1]}/',
    '  File "<string>", line 1 in ',
    "Extension modules: ",
)


def is_own_frame(line: str) -> bool:
    """Whether a line of `faulthandler`'s is about obsray. Those would push a user's own out of sight."""
    return line.startswith(_OWN_FRAMES) and ", in " not in line


def unacknowledged_bytes(sock: socket.socket) -> int:
    """What a TCP socket has taken, and the other kernel has not confirmed. A local socket has delivered all."""
    with contextlib.suppress(OSError, ValueError):  # It has been closed.
        if sock.family != socket.AF_UNIX:
            return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def is_acknowledged(fd: int, within: float) -> bool:
    """Whether the other kernel has answered all that this TCP socket has had to repeat, or anything lately.

    One whose buffer is full is asked less and less often, so its last answer may be minutes old.
    """
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, retransmits, probes, since_ack = _TCP_INFO.unpack(info)
        return bool(state == _ESTABLISHED and (not (retransmits or probes) or since_ack < within * 1000))
    return False
