"""The records from which a write with `resume=True` carries on.

`plan` says what the write is and how it was cut into units. Each `units_*` lists the files of units that are done.
They are in the write's `_writing_<id>` folder, or under the `checkpoint_path`.
"""

import os
from collections.abc import Sequence

from obsray.data.checkpoint import CheckpointConfig
from obsray.data.exceptions import ExecutionError
from obsray.data.io import commits, paths, storage
from obsray.data.io.commits import Folder, Record
from obsray.data.io.sink import Written
from obsray.data.plan.units import Layout
from obsray.data.runs.fingerprint import Fingerprint


class Plan(Record):
    """The record of what a write is, and of how it was divided."""

    fingerprint: Fingerprint
    layout: Layout


class Done(Record):
    """Units whose rows are all in these files."""

    units: list[int]
    stamp: str
    files: list[Written]
    bad_rows: int
    errored_blocks: int


class Finished(Record):
    """The record of a write that is complete, with its files."""

    fingerprint: Fingerprint
    files: list[str]


class Progress:
    """One write's records."""

    def __init__(self, folder: Folder, write: str, checkpoint: CheckpointConfig | None) -> None:
        self._data = folder
        self._write = write
        self._is_apart = checkpoint is not None and checkpoint.checkpoint_path is not None
        self._home = Folder(folder.filesystem, folder.at(f"_writing_{write}"))
        if checkpoint is not None and checkpoint.checkpoint_path is not None:
            filesystem, path = paths.locate(checkpoint.checkpoint_path, checkpoint.override_filesystem)
            self._home = Folder(filesystem, f"{path}/{write}")

    @property
    def plan_path(self) -> str:
        return self._home.at("plan")

    def plan(self) -> Plan | None:
        return commits.load(self._home.filesystem, self.plan_path, Plan)

    def save_plan(self, plan: Plan) -> None:
        storage.make_folder(self._home.filesystem, self._home.path)
        commits.save(self._home.filesystem, self.plan_path, plan)

    def save(self, done: Done) -> None:
        self._data.sync_staged(self._write, (file.staged for file in done.files))
        commits.save(
            self._home.filesystem, self._home.at(f"units_{done.units[0]}_{os.urandom(4).hex()}"), done
        )

    def done(self) -> list[Done]:
        """No unit is in two of them. Those whose files are gone are deleted, so that the units run again."""
        filesystem = self._home.filesystem
        found = [
            e.path for e in storage.entries(filesystem, self._home.path) if e.base_name.startswith("units_")
        ]
        loaded = storage.each(filesystem, lambda path: commits.load(filesystem, path, Done), found)
        present, kept = self._data.files_of(self._write), []
        seen: set[tuple[int, str]] = set()
        for path, done in zip(found, loaded, strict=True):
            units = {(unit, done.stamp) for unit in done.units} if done else set()
            if done and not units & seen and all(file.staged in present for file in done.files):
                seen |= units
                kept.append(done)
            else:
                storage.delete(filesystem, path)
        return kept

    def delete(self) -> None:
        if self._is_apart:
            storage.delete_folder(self._home.filesystem, self._home.path)


def difference(before: Fingerprint, now: Fingerprint) -> str | None:
    """What changed, in words."""
    if [name for name, _ in before.steps] != [name for name, _ in now.steps]:
        was, is_now = (", ".join(name for name, _ in reversed(one.steps[:-1])) for one in (before, now))
        return f"the plan changed: it was {was}, and is now {is_now}"
    # Lists of files come last, since a single file says more.
    for name in sorted({*before.inputs, *now.inputs}, key=lambda name: (name.startswith("the list"), name)):
        if before.inputs.get(name) != now.inputs.get(name):
            what = (
                "is new"
                if name not in before.inputs
                else "is gone"
                if name not in now.inputs
                else "is different"
            )
            return f"the inputs changed: {name} {what}"
    for (name, one), (_, other) in zip(before.steps, now.steps, strict=True):
        if one != other:
            return f"the plan changed in {name}: its code or arguments, or a value that it uses"
    return None


def is_finished(folder: Folder, now: Fingerprint, appends: bool) -> bool:
    """Whether this very write has committed, and its files are still there."""
    writes, clash = folder.writes("finished"), None
    contents = folder.contents() if writes else {}
    for write in writes:
        record = commits.load(folder.filesystem, folder.at(f"_finished_{write}"), Finished)
        if record is None or folder.is_open(write) or not all(name in contents for name in record.files):
            continue
        changed = difference(record.fingerprint, now)
        if changed is None:
            return True
        before = record.fingerprint
        same_steps = [name for name, _ in before.steps] == [name for name, _ in now.steps]
        if appends and same_steps and _files(before) & _files(now):
            clash = (
                f"cannot resume the write to {folder.path}: it has finished, and since then {changed}. Appending "
                "could write rows twice. Use mode='overwrite', or resume=False to append all the same."
            )
    if clash:
        raise ExecutionError(clash)
    return False


def _files(fingerprint: Fingerprint) -> set[str]:
    return {name for name in fingerprint.inputs if "(step " not in name}


def mark_finished(folder: Folder, write: str, fingerprint: Fingerprint, files: Sequence[Written]) -> None:
    """Called before the commit. The record counts only once the write is no longer open."""
    record = Finished(fingerprint, [file.name for file in files])
    commits.save(folder.filesystem, folder.at(f"_finished_{write}"), record)
