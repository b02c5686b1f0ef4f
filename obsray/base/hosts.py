"""Telling this machine from others that see the same files. A process id means nothing anywhere else."""

import contextlib
import fcntl
import os
from pathlib import Path

import msgspec

from obsray.base import procfs

_NETWORK_FILE_SYSTEMS = {
    "9p", "afs", "beegfs", "ceph", "cifs", "gfs2", "glusterfs", "gpfs", "lustre", "nfs", "nfs4", "ocfs2",
    "panfs", "pvfs2", "smb3", "smbfs", "virtiofs", "wekafs",
}  # fmt: skip


class Host(msgspec.Struct, frozen=True):
    """Where a process id is valid: one PID namespace, during one boot of one machine."""

    boot: str
    pid_namespace: int


def here() -> Host:
    return Host(procfs.boot_id(), procfs.pid_namespace())


def is_shared(path: Path) -> bool:
    """Whether it is on a file system that other machines may have mounted."""
    kind = procfs.file_system_of(path)
    return kind in _NETWORK_FILE_SYSTEMS or (
        kind.partition(".")[0] == "fuse" and kind != "fuse.fuse-overlayfs"
    )


def hold_for_life(path: Path) -> None:
    """Lock a file until this process ends. Its children do not inherit the lock."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_held(path: Path) -> bool:
    """Whether another process holds a POSIX lock on the file. True also if the file system cannot say."""
    try:
        with open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
