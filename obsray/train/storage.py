"""The folder of one training run or one trial.

    checkpoints.json      the manifest: `format`, `next`, and each one's `name`, `index`, `metrics`, `state`
    checkpoint_000003/    a checkpoint. It counts only once the manifest lists it
    .staging-<token>/     a checkpoint that is still being written
    settings.json         see `train.settings`
    result.json           reported metrics, one JSON object a line
    error.pkl, error.txt  why the run failed

Any number of workers may `stage`. One process, the run's coordinator, does everything else. Files move into
place before the manifest names them, and are removed only after it has ceased to, so a kill at any moment
leaves whole checkpoints.

Only a local disk can rename a folder. An object store would copy each file, which S3 refuses above 5 GB. So
elsewhere workers upload straight to `checkpoint_<token>/`, or to the name that the user chose, and
`.staging-<token>/` holds only an empty `<folder>.uploading`, by which an unfinished upload is swept away.
"""

import contextlib
import json
import math
import pickle
import posixpath
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from obsray.base.stored import loads as load_stored
from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import CheckpointConfig

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

FORMAT = 1
_MANIFEST = "checkpoints.json"
_RESULTS = "result.json"
_STAGING = ".staging-"
_UPLOADING = ".uploading"
_OWN_FILES = (_MANIFEST, _RESULTS, "settings.json", "error.pkl", "error.txt")


class StorageError(RuntimeError):
    """A run's folder cannot be read or written as it should."""


@dataclass(frozen=True)
class Committed:
    """A checkpoint that is completely stored, with what was reported with it."""

    checkpoint: Checkpoint
    index: int
    """Counts a run's checkpoints from 0, across restarts."""
    metrics: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    """What the coordinator needs in order to resume from here. JSON values."""


def require_checkpoint_name(name: str) -> None:
    if "/" in name or name.startswith(".") or name in ("", *_OWN_FILES):
        raise ValueError(f"{name!r} cannot name a checkpoint: use a plain folder name")


def lookup(metrics: Mapping[str, Any], name: str) -> Any:
    """A metric, where `a/b` may also mean `metrics["a"]["b"]`. `None` if it is missing."""
    if name in metrics:
        return metrics[name]
    for key, value in metrics.items():
        if isinstance(value, Mapping) and name.startswith(f"{key}/"):
            return lookup(value, name[len(str(key)) + 1 :])
    return None


def number(metrics: Mapping[str, Any], name: str) -> float | None:
    """A metric as a float; `None` if it is missing, NaN or no number."""
    value = lookup(metrics, name)
    try:
        result = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return None
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return None if math.isnan(result) else result


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def to_keep(committed: Sequence[Committed], config: CheckpointConfig) -> list[Committed]:
    """The best `num_to_keep` and the latest, oldest first. Without a score, and in a tie, newer is better."""
    if config.num_to_keep is None:
        return list(committed)
    sign = 1 if config.checkpoint_score_order == "max" else -1

    def rank(entry: Committed) -> tuple[bool, float, int]:
        name = config.checkpoint_score_attribute
        score = number(entry.metrics, name) if name else None
        return score is not None, sign * (score or 0.0), entry.index

    best = {entry.index for entry in sorted(committed, key=rank)[-config.num_to_keep :]}
    return [entry for entry in committed if entry.index in best or entry is committed[-1]]


class RunStorage(files.Located):
    """One run's checkpoints, results and error. It pickles, so workers can be given it to `stage` with."""

    def __init__(self, filesystem: "FileSystem", path: str, config: CheckpointConfig | None = None) -> None:
        super().__init__(path, filesystem)
        self.config = config or CheckpointConfig()
        self.checkpoints: list[Committed] = []
        """Oldest first."""
        self._next = 0

    @property
    def latest(self) -> Committed | None:
        return self.checkpoints[-1] if self.checkpoints else None

    def file(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def load(self) -> "RunStorage":
        """Read the manifest, if there is one. Writes nothing."""
        data = files.read(self.filesystem, self.file(_MANIFEST))
        if data is None:
            return self
        try:
            manifest = json.loads(data)
            if manifest["format"] != FORMAT:
                raise StorageError(
                    f"{self.file(_MANIFEST)} has format {manifest['format']}; this obsray reads {FORMAT}"
                )
            self._next = manifest["next"]
            self.checkpoints = [self._entry(**entry) for entry in manifest["checkpoints"]]
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self.file(_MANIFEST)} is damaged: {error!r}") from error
        return self

    def open(self) -> "RunStorage":
        """Create the folder or load it, and remove what an interrupted attempt left half-written."""
        self.filesystem.create_dir(self.path)
        self.load()
        for name in files.names(self.filesystem, self.path):
            if name.startswith(_STAGING):
                self.discard(name.removeprefix(_STAGING))
        return self

    def stage(self, checkpoint: Checkpoint, token: str, name: str | None = None) -> None:
        """Upload files for a later `commit(token, name=name)`. The files of all who use a token are merged."""
        target = self.file(_STAGING + token)
        if self.remote is not None:
            # In this order, since another rank writes the mark before the folder.
            if name is None or (
                files.is_folder(self.remote, self.file(name)) and name not in self._uploads(token)
            ):
                name = f"checkpoint_{token}"
            self._mark(token, name)
            target = self.file(name)
        files.copy_folder(checkpoint.remote, checkpoint.path, self.remote, target)

    def discard(self, token: str) -> None:
        """Remove what was staged with a token and has not been committed."""
        for name in self._uploads(token):
            if not self._lists(name):
                files.remove_folder(self.filesystem, self.file(name))
        files.remove_folder(self.filesystem, self.file(_STAGING + token))

    def _mark(self, token: str, name: str) -> None:
        self.filesystem.create_dir(self.file(_STAGING + token))
        self.filesystem.open_output_stream(self.file(f"{_STAGING}{token}/{name}{_UPLOADING}")).close()

    def _uploads(self, token: str) -> list[str]:
        """The folders that workers upload to with this token."""
        if self.remote is None:
            return []
        marks = files.names(self.remote, self.file(_STAGING + token))
        found = [mark.removesuffix(_UPLOADING) for mark in marks if mark.endswith(_UPLOADING)]
        return [name for name in found if name and not name.startswith(".")]

    def _lists(self, name: str) -> bool:
        return any(entry.checkpoint.path == self.file(name) for entry in self.checkpoints)

    def name_of(self, token: str) -> str:
        """The folder that `commit` would give to what is staged with a token."""
        uploads = self._uploads(token)
        return uploads[0] if uploads else self._free_name()

    def commit(
        self,
        token: str,
        metrics: Mapping[str, Any],
        *,
        state: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Committed:
        """Make the staged files the latest checkpoint, and remove those that are no longer kept."""
        staged = self.file(_STAGING + token)
        if not files.is_folder(self.filesystem, staged):
            raise StorageError(
                f"A worker wrote a checkpoint under {self.path}, but it cannot be seen from here. "
                "On several machines, `storage_path` must be shared: a network folder or an object store."
            )
        uploads = self._uploads(token)
        name = name or self.name_of(token)
        entry = self._entry(name, self._next, files.plain(metrics), files.plain(state or {}))
        if self._lists(name):
            raise ValueError(f"There is already a checkpoint named {name!r} in {self.path}")
        if name not in uploads:
            # A kill between the move and the manifest leaves a folder of this name that nothing lists.
            files.remove_folder(self.filesystem, entry.checkpoint.path)
        if self.remote is None:
            self.filesystem.move(staged, entry.checkpoint.path)
        for other in uploads:
            if other != name:  # The name was taken, or not every rank gave it.
                self._mark(token, name)
                files.copy_folder(self.remote, self.file(other), self.remote, entry.checkpoint.path)
        self._publish(to_keep([*self.checkpoints, entry], self.config), self._next + 1)
        self.discard(token)
        return entry

    def set_results_aside(self) -> None:
        files.set_aside(self.filesystem, self.file(_RESULTS))

    def clear(self) -> None:
        """Forget every checkpoint and result, to start again from nothing."""
        if self.checkpoints:
            self._publish([], self._next)
        self._remove(_RESULTS)
        self.set_error(None)

    def append_results(self, results: Sequence[Mapping[str, Any]]) -> None:
        if results:
            lines = b"".join(files.to_json(result) + b"\n" for result in results)
            files.append(self.filesystem, self.file(_RESULTS), lines)

    def read_results(self) -> list[dict[str, Any]]:
        """Every result that was appended. A line that a crash cut short is skipped."""
        results = []
        for line in (files.read(self.filesystem, self.file(_RESULTS)) or b"").splitlines():
            with contextlib.suppress(ValueError):
                results.append(json.loads(line))
        return results

    def set_error(self, error: BaseException | None) -> None:
        if error is None:
            self._remove("error.pkl")
            self._remove("error.txt")
            return
        from obsray.base import pickling

        text = "".join(traceback.format_exception(error))
        files.write(self.filesystem, self.file("error.txt"), text.encode(errors="replace"))
        try:
            data = pickling.dumps(error)
        except Exception:
            data = pickle.dumps(RuntimeError(text))
        files.write(self.filesystem, self.file("error.pkl"), data)

    def read_error(self) -> BaseException | None:
        data = files.read(self.filesystem, self.file("error.pkl"))
        if data is None:
            return None
        try:
            error: BaseException = load_stored(data)
        except Exception:  # Its class may not be importable here.
            error = RuntimeError((files.read(self.filesystem, self.file("error.txt")) or b"").decode())
        return error

    def _free_name(self) -> str:
        """Skips the checkpoints of whatever else used this folder: they are not ours to replace."""
        if self._next == 0 and not self.checkpoints:
            taken = [name.removeprefix("checkpoint_") for name in files.names(self.filesystem, self.path)]
            self._next = 1 + max(
                (int(name) for name in taken if len(name) == 6 and name.isdecimal()), default=-1
            )
        return f"checkpoint_{self._next:06d}"

    def _entry(self, name: str, index: int, metrics: dict[str, Any], state: dict[str, Any]) -> Committed:
        require_checkpoint_name(name)
        return Committed(Checkpoint(self.file(name), self.filesystem), index, metrics, state)

    def _publish(self, kept: list[Committed], next_index: int) -> None:
        entries = [
            {
                "name": posixpath.basename(e.checkpoint.path),
                "index": e.index,
                "metrics": e.metrics,
                "state": e.state,
            }
            for e in kept
        ]
        manifest = {"format": FORMAT, "next": next_index, "checkpoints": entries}
        files.write(self.filesystem, self.file(_MANIFEST), json.dumps(manifest).encode())
        staying = {entry.index for entry in kept}
        dropped = [entry for entry in self.checkpoints if entry.index not in staying]
        self.checkpoints, self._next = kept, next_index
        for entry in dropped:
            files.remove_folder(self.filesystem, entry.checkpoint.path)

    def _remove(self, name: str) -> None:
        if files.is_file(self.filesystem, self.file(name)):
            self.filesystem.delete_file(self.file(name))
