"""One write's way from open to committed or aborted, on the driver. `commits` describes the records."""

import contextlib
import os
import posixpath
import socket
import time
from collections.abc import Sequence
from typing import Any

import psutil
import pyarrow.fs as pafs

import obsray
from obsray.base import procfs
from obsray.base.exceptions import RayError, RayTaskError, TaskCancelledError
from obsray.data.datasource import SaveMode
from obsray.data.exceptions import ExecutionError
from obsray.data.io import commits, partitions, storage
from obsray.data.io.commits import Commit, Folder, Record
from obsray.data.io.sink import Written
from obsray.data.runs.execution import Execution

_CANCEL_SECONDS = 10
_TURN_SECONDS = 60.0
"""After this long, an overwrite takes the turn from one that may have died on another machine."""
_POLL_SECONDS = 0.05


class Owner(Record):
    """The process that writes. `pid` is `None` once it has let go of a write that can be resumed."""

    machine: str
    pid: int | None
    started: float
    resumable: bool

    @staticmethod
    def me(resumable: bool) -> "Owner":
        return Owner(_machine(), os.getpid(), _age_of(os.getpid()) or 0, resumable)

    @property
    def alive(self) -> bool | None:
        """`None` if it is on another machine."""
        if self.pid is None:
            return False
        return _age_of(self.pid) == self.started if self.machine == _machine() else None


def _machine() -> str:
    """Process ids mean the same to two processes with the same answer."""
    return f"{socket.gethostname()} {procfs.boot_id()} pid:[{procfs.pid_namespace()}]"


def _age_of(pid: int) -> float | None:
    """When it started, in seconds after boot, which setting the clock does not change."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return float(round(process.create_time() - psutil.boot_time(), 2))
    return None


def new_id() -> str:
    """The time comes first, so that appended files sort after the earlier ones."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(3).hex()}"


def prepare(folder: Folder, create: bool) -> dict[str, Owner]:
    """Finish what earlier writes committed and clear what dead ones left. Returns those that are still open."""
    filesystem = folder.filesystem
    kind = filesystem.get_file_info(folder.path).type
    if kind == pafs.FileType.File:
        raise NotADirectoryError(f"{folder.path} is a file, and a dataset is written as a folder of files")
    if not create and kind == pafs.FileType.NotFound and storage.has_rename(filesystem):
        raise FileNotFoundError(f"{folder.path} does not exist, and try_create_dir is false")
    for write in folder.writes("commit"):
        if commit := folder.commit_of(write):
            folder.finish(write, commit)
    still_open = {}
    for write in folder.writes("writing"):
        if owner := commits.load(filesystem, folder.at(f"_writing_{write}/owner"), Owner):
            if owner.alive is False and not owner.resumable:
                Transaction(folder, write, inherited=True).abort()
            else:
                still_open[write] = owner
    return still_open


class Transaction:
    """An open write. If `inherited`, another process began it, whose tasks may have left files."""

    def __init__(self, folder: Folder, id: str, inherited: bool = False) -> None:
        self.folder = folder
        self.id = id
        self.bad_rows_name = f"bad-{id}"
        """How the names of its files of bad rows start. They may be inside the folder that it overwrites."""
        self.executions: list[Execution] = []
        self.superseded = False
        """Some of its files were written again under other names."""
        self._inherited = inherited
        self._owner = Owner.me(False)
        self._owner_path = folder.at(f"_writing_{id}/owner")

    @property
    def abandoned(self) -> list[Any]:
        return [attempt for execution in self.executions for attempt in execution.abandoned]

    def open(self, resumable: bool) -> None:
        self._owner = Owner.me(resumable)
        storage.make_folder(self.folder.filesystem, posixpath.dirname(self._owner_path))
        commits.save(self.folder.filesystem, self._owner_path, self._owner)

    def _is_mine(self) -> bool:
        return commits.load(self.folder.filesystem, self._owner_path, Owner) == self._owner

    def commit(self, files: Sequence[Written], mode: SaveMode) -> None:
        self.folder.sync_staged(self.id, (file.staged for file in files))
        stray, unsure = self._inherited or self.superseded or bool(self.abandoned), self._is_unsure()
        remove: list[str] = []
        while mode in (SaveMode.OVERWRITE, SaveMode.OVERWRITE_PARTITIONS) and self._is_mine():
            self._take_turn()
            remove = self._replaced(files, mode)
            if storage.exists(self.folder.filesystem, self._turn_of(self.id)):
                break
        if not self._is_mine():
            raise ExecutionError(
                f"the write to {self.folder.path} cannot commit: {self._owner_path} was deleted, or another run "
                "has resumed it. This run changed nothing."
            )
        commit = Commit({file.name: file.staged for file in files}, remove, stray, unsure)
        commits.save(self.folder.filesystem, self.folder.at(f"_commit_{self.id}"), commit)
        self.folder.finish(self.id, commit)
        replaced = sum(commits.record_of(name) is None for name in remove)
        self.executions[0].committed(self.folder.path, len(files), replaced)

    def _turn_of(self, write: str) -> str:
        return self.folder.at(f"_writing_{write}/turn")

    def _take_turn(self) -> None:
        """Two overwrites that listed the old files at the same time would both keep their new ones.

        The younger of two withdraws, and does not ask again while an older one does. So the oldest always gets through.
        """
        filesystem, since = self.folder.filesystem, dict[str, float]()
        asking = storage.exists(filesystem, self._turn_of(self.id))  # The run that this one resumes may have.
        while True:
            rivals = self._rivals()
            if asking and not rivals:
                return
            is_oldest = all(self.id < write for write in rivals)
            if is_oldest and not asking:
                storage.put(filesystem, self._turn_of(self.id), b"")
                asking = True
                continue
            if asking and not is_oldest:
                storage.delete(filesystem, self._turn_of(self.id))
                asking = False
            time.sleep(_POLL_SECONDS)
            since = {write: since.get(write, time.monotonic()) for write in rivals}
            for write in rivals:
                if time.monotonic() - since[write] > _TURN_SECONDS:
                    storage.delete(filesystem, self._turn_of(write))

    def _rivals(self) -> list[str]:
        filesystem, rivals = self.folder.filesystem, []
        for write in self.folder.writes("writing"):
            if write != self.id and storage.exists(filesystem, self._turn_of(write)):
                owner = commits.load(filesystem, self.folder.at(f"_writing_{write}/owner"), Owner)
                if owner and owner.alive is not False:
                    rivals.append(write)
        return rivals

    def _replaced(self, files: Sequence[Written], mode: SaveMode) -> list[str]:
        folder = self.folder
        if mode == SaveMode.OVERWRITE_PARTITIONS:
            return partitions.replaced(folder.contents(), {file.name: file.kinds for file in files})
        for write, owner in prepare(folder, create=True).items():
            if owner.alive is False:
                Transaction(folder, write, inherited=True).abort()
        old = [name for name in folder.contents() if commits.write_of(name) != self.bad_rows_name]
        for write in folder.writes("files"):
            old += [*folder.files_of(write), f"_files_{write}"]
        old += [f"_finished_{write}" for write in folder.writes("finished") if write != self.id]
        return list(dict.fromkeys(old))

    def _is_unsure(self) -> bool:
        """Whether a task may still upload a file. With rename none can: its folder will be gone."""
        if storage.has_rename(self.folder.filesystem):
            return False
        if self._inherited or not self.abandoned or not obsray.is_initialized():
            return self._inherited or bool(self.abandoned)
        _, running = obsray.wait(self.abandoned, num_returns=len(self.abandoned), timeout=_CANCEL_SECONDS)
        return bool(running) or not all(map(_surely_ended, self.abandoned))

    def abort(self) -> None:
        """Leave the folder as it was; or if the commit record was written after all, finish it."""
        if commit := self.folder.commit_of(self.id):
            self.folder.finish(self.id, commit)
        elif self.folder.is_open(self.id):
            storage.delete(self.folder.filesystem, self.folder.at(f"_finished_{self.id}"))
            self.folder.close(self.id, [], stray=True, unsure=self._is_unsure())

    def let_go(self) -> None:
        """Leave it open for a later run."""
        if self._is_mine():
            commits.save(self.folder.filesystem, self._owner_path, Owner("", None, 0, resumable=True))


def _surely_ended(completed: Any) -> bool:
    try:
        obsray.get(completed)
    except RayError as error:
        # A node that was declared dead may only be cut off.
        return isinstance(error, RayTaskError | TaskCancelledError)
    return True
