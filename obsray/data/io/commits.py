"""What a folder holds while writes to it begin, commit and die. Readers and writers both go by this.

The name of each file of a write starts with the write's id. Beside the data there may be:

- `_writing_<id>/owner`: the write is open, and none of its files counts. With rename they are in that folder;
  without, they are already under their final names.
- `_writing_<id>/turn`: it is an overwrite that wants to commit. Only one that sees no other such file goes ahead.
- `_commit_<id>`: it has committed. Creating this file is the one step from all old to all new. It lists what is
  left to do, which anyone may finish, several at once. It is deleted last.
- `_files_<id>`: only these of its files count. Left where a task that was given up may still upload one.
- `_finished_<id>`: what a write with `resume=True` wrote, so that running it again does nothing.
"""

import contextlib
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import pyarrow.fs as pafs

from obsray.data.exceptions import ReadError
from obsray.data.io import storage

_VERSION = 1
_ID = re.compile(r"[0-9a-f]{20}")
_RECORD = re.compile(rf"(?:^|/)\.?_(writing|commit|files|finished)_({_ID.pattern})(?=$|[/.])")
_MOST_LISTINGS = 50
_PATIENT_LISTINGS = 10
_MOST_MOVES = 10


class Record(msgspec.Struct, kw_only=True):
    """A small, versioned file that a write keeps in its folder."""

    version: int = _VERSION


class Commit(Record):
    """Names are relative to the folder."""

    files: dict[str, str]
    """Each new file's final name, and where it was written."""
    remove: list[str]
    stray: bool = False
    """Attempts that failed may have left files under final names."""
    unsure: bool = False
    """And may still add some."""


class Files(Record):
    """A record that lists data files."""

    names: list[str]


R = TypeVar("R", bound=Record)


def load(filesystem: pafs.FileSystem, path: str, kind: type[R]) -> R | None:
    """`None` also for a record that was cut short, and so never took effect."""
    data = storage.get(filesystem, path)
    try:
        version = msgspec.json.decode(data or b"", type=Record).version
    except msgspec.DecodeError:
        return None
    if version > _VERSION:
        raise ReadError(
            f"{path} was written by a newer obsray (format {version}); upgrade to use this folder"
        )
    return msgspec.json.decode(data or b"", type=kind)


def save(filesystem: pafs.FileSystem, path: str, record: Record) -> None:
    storage.put(filesystem, path, msgspec.json.encode(record))


def record_of(name: str) -> tuple[str, str] | None:
    """The kind of record that a path is or lies in, and its write's id."""
    found = _RECORD.search(name)
    return (found[1], found[2]) if found else None


def write_of(name: str) -> str:
    return posixpath.basename(name).partition("_")[0]


@dataclass(frozen=True)
class Folder:
    """A folder that is written to, and the records of its writes."""

    filesystem: pafs.FileSystem
    path: str

    def at(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def relative(self, path: str) -> str:
        return path.removeprefix(self.path).lstrip("/")

    def writes(self, kind: str) -> list[str]:
        """The ids of the writes that have that kind of record here, oldest first."""
        names = (entry.base_name for entry in storage.entries(self.filesystem, self.path))
        return sorted(
            found[1] for name in names if name[0] == "_" and (found := record_of(name)) and found[0] == kind
        )

    def sync_staged(self, write: str, names: Iterable[str]) -> None:
        """Call this before a record that names them is saved."""
        storage.sync(self.filesystem, map(self.at, [*names, f"_writing_{write}"]))

    def is_open(self, write: str) -> bool:
        return storage.exists(self.filesystem, self.at(f"_writing_{write}/owner"))

    def commit_of(self, write: str) -> Commit | None:
        path = self.at(f"_commit_{write}")
        commit = load(self.filesystem, path, Commit)
        if commit and not all(map(_stays_inside, [*commit.files, *commit.files.values(), *commit.remove])):
            raise ReadError(
                f"{path} names files outside its folder, so no write of obsray's made it. Delete it."
            )
        return commit

    def finish(self, write: str, commit: Commit) -> None:
        filesystem = self.filesystem
        moves = {name: staged for name, staged in commit.files.items() if name != staged}
        for parent in {posixpath.dirname(self.at(name)) for name in moves}:
            storage.make_folder(filesystem, parent)
        for name, staged in moves.items():
            self._move(write, self.at(staged), self.at(name))
        self.delete(commit.remove)
        storage.sync(filesystem, [self.path, *map(self.at, _folders_of([*moves, *commit.remove]))])
        self.close(write, list(commit.files), commit.stray, commit.unsure)
        storage.delete(filesystem, self.at(f"_commit_{write}"))

    def _move(self, write: str, staged: str, final: str) -> None:
        for left in reversed(range(_MOST_MOVES)):
            try:
                self.filesystem.move(staged, final)
                return
            except OSError:
                if storage.exists(self.filesystem, final) or self.commit_of(write) is None:
                    return
                if not left:
                    raise
            # Another write may have deleted the folder, which it found empty.
            with contextlib.suppress(FileNotFoundError):
                storage.make_folder(self.filesystem, posixpath.dirname(final))

    def close(self, write: str, kept: list[str], stray: bool, unsure: bool) -> None:
        """Delete all that the write made, but for the files that it keeps."""
        if not storage.has_rename(self.filesystem):
            if unsure:
                save(self.filesystem, self.at(f"_files_{write}"), Files(kept))
            if stray:
                self.delete(self.files_of(write) - set(kept))
        storage.delete_folder(self.filesystem, self.at(f"_writing_{write}"))

    def files_of(self, write: str) -> set[str]:
        """Wherever they are, and whether they count or not."""
        top = self.at(f"_writing_{write}") if storage.has_rename(self.filesystem) else self.path
        found = storage.entries(self.filesystem, top, recursive=True)
        return {
            self.relative(entry.path) for entry in found if entry.is_file and write_of(entry.path) == write
        }

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, and the folders that this leaves empty."""
        names = list(names)
        storage.each(self.filesystem, lambda name: storage.delete(self.filesystem, self.at(name)), names)
        storage.delete_if_empty(self.filesystem, map(self.at, sorted(_folders_of(names), reverse=True)))

    def contents(self) -> dict[str, pafs.FileInfo]:
        """The files that count, at any depth, by their relative names. Commits are finished on the way.

        A listing takes time, and may catch part of a write, so it stands only if the next one is the same. In a folder
        that never stops growing, it is enough that the next one only has further writes.
        """
        earlier = None
        for number in range(_MOST_LISTINGS):
            # Raised where a folder vanishes while it is listed.
            with contextlib.suppress(FileNotFoundError):
                if (found := self._listed()) is None:
                    continue
                if earlier is not None and (
                    earlier.keys() == found.keys()
                    or (number >= _PATIENT_LISTINGS and _only_gains_writes(earlier, found))
                ):
                    return {self.relative(path): found[path] for path in earlier}
                earlier = found
        raise ReadError(
            f"{self.path} was changed by a write each of the {_MOST_LISTINGS} times that it was listed"
        )

    def _listed(self) -> dict[str, pafs.FileInfo] | None:
        """`None` if it has to be listed again."""
        listed = storage.entries(self.filesystem, self.path, recursive=True)
        files = {entry.path: entry for entry in listed if entry.is_file}
        records: dict[tuple[str, str], set[str]] = {}
        for path in [*files, *self._above()]:
            if found := _RECORD.search(path):
                where = path[: found.start()] or ("/" if path[0] == "/" else "")
                records.setdefault((where, found[2]), set()).add(found[1])
        counted: dict[str, set[str]] = {}
        for (where, write), kinds in records.items():
            top = Folder(self.filesystem, where)
            if kinds & {"writing", "commit"} and (commit := top.commit_of(write)):
                if top._try_to_finish(write, commit):
                    return None
                counted[write] = top._as_if_finished(commit, self, files)
            elif kinds & {"writing", "commit"} and top.is_open(write):
                counted[write] = set()
            elif top._has_ended_since(write, kinds, files):
                return None
            elif "files" in kinds and (only := load(self.filesystem, top.at(f"_files_{write}"), Files)):
                counted[write] = set(map(top.at, only.names))
        return {
            path: info
            for path, info in files.items()
            if not (records and record_of(self.relative(path)))
            and (not counted or path in counted.get(write_of(path), (path,)))
        }

    def _has_ended_since(self, write: str, kinds: set[str], files: dict[str, pafs.FileInfo]) -> bool:
        """Whether a record that was listed is gone."""
        listed = [name for name in (f"_writing_{write}/owner", f"_commit_{write}") if self.at(name) in files]
        listed += [f"_writing_{write}"] if "writing" in kinds else []
        return not all(storage.exists(self.filesystem, self.at(name)) for name in listed)

    def _above(self) -> list[str]:
        """A partition's records are in the folders above it."""
        found, path = [], self.path
        while "=" in posixpath.basename(path):
            path = posixpath.dirname(path)
            with contextlib.suppress(OSError):
                found += [entry.path for entry in storage.entries(self.filesystem, path)]
        return found

    def _try_to_finish(self, write: str, commit: Commit) -> bool:
        try:
            self.finish(write, commit)
        except OSError:
            # Such as a reader that may not write.
            return False
        return True

    def _as_if_finished(self, commit: Commit, asked: "Folder", files: dict[str, pafs.FileInfo]) -> set[str]:
        """Apply the commit to a listing of `asked`. Returns the paths of the new files."""
        for name in commit.remove:
            files.pop(self.at(name), None)
        for name, staged in commit.files.items():
            if self.at(name).startswith(asked.at("")) and self.at(name) not in files:
                files[self.at(name)] = self.filesystem.get_file_info(self.at(staged))
                if not files[self.at(name)].is_file:
                    raise ReadError(f"{self.at(name)} is missing, though a write committed it")
        return set(map(self.at, commit.files))


def _only_gains_writes(earlier: dict[str, pafs.FileInfo], later: dict[str, pafs.FileInfo]) -> bool:
    added = filter(_ID.fullmatch, map(write_of, later.keys() - earlier.keys()))
    return earlier.keys() <= later.keys() and set(added).isdisjoint(map(write_of, earlier))


def _folders_of(names: Iterable[str]) -> set[str]:
    return {name.rsplit("/", up)[0] for name in names for up in range(1, name.count("/") + 1)}


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")
