"""A checkpoint is a folder on a pyarrow file system."""

import contextlib
import json
import os
import posixpath
import tempfile
from collections.abc import Iterator
from typing import Any

from obsray.base import current
from obsray.train import files

_METADATA = ".metadata.json"


class Checkpoint(files.Located):
    """Names a folder of saved state. It holds no data itself, so it is cheap to pass around."""

    @classmethod
    def from_directory(cls, path: "str | os.PathLike[str]") -> "Checkpoint":
        """A folder on this machine. It must stay in place until `report` has returned."""
        folder = os.path.abspath(os.path.expanduser(path))
        return cls(folder, files.locate(folder)[0] if current.is_remote_driver() else None)

    def to_directory(self, path: "str | os.PathLike[str] | None" = None) -> str:
        """Copy the files to a local folder, by default a new temporary one that the caller removes."""
        self._require()
        place = files.Located(tempfile.mkdtemp(prefix="checkpoint_") if path is None else path)
        if place.remote is not None:
            raise ValueError(f"`to_directory` takes a local folder; got {path!r}")
        target = place.path
        if not (self.remote is None and os.path.realpath(target) == os.path.realpath(self.path)):
            files.copy_folder(self.remote, self.path, None, target)
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """A local folder with the files, for reading. It is a temporary copy only if it has to be."""
        if self.remote is None:
            self._require()
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            yield self.to_directory(folder)

    def get_metadata(self) -> dict[str, Any]:
        data = files.read(self.filesystem, posixpath.join(self.path, _METADATA))
        return {} if data is None else dict(json.loads(data))

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        files.write(self.filesystem, posixpath.join(self.path, _METADATA), json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def _require(self) -> None:
        if not files.is_folder(self.remote, self.path):
            raise FileNotFoundError(
                f"{self} does not exist: `num_to_keep` removed it, or this machine cannot see that path"
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path and self.remote == other.remote

    def __hash__(self) -> int:
        return hash(self.path)

    def __fspath__(self) -> str:
        raise TypeError("A Checkpoint is not a path: use `with checkpoint.as_directory() as folder:`")

    def __repr__(self) -> str:
        return f"Checkpoint(filesystem={self.filesystem.type_name}, path={self.path})"
