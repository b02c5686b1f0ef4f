"""A trial's working directory, where the search's storage is not the node's own disk."""

import os
import posixpath
import shutil
import stat
import sys
from pathlib import Path

from obsray.train import files
from obsray.train.storage import RunStorage

FOLDER = "artifacts"


class Artifacts:
    """A folder on this node, and its copy in the trial's storage. Links are not followed."""

    def __init__(self, folder: str, storage: RunStorage) -> None:
        self._folder = Path(folder)
        self._filesystem, self._target = storage.filesystem, storage.file(FOLDER)
        self._sent: dict[Path, tuple[int, int]] = {}

    def fetch(self) -> None:
        """What earlier attempts of the trial left."""
        if files.is_folder(self._filesystem, self._target):
            files.copy_folder(self._filesystem, self._target, None, str(self._folder))
            self._sent = self._versions()

    def send(self) -> bool:
        """Copy what has changed. False if that fails."""
        try:
            for path, version in self._versions().items():
                if self._sent.get(path) != version:
                    target = posixpath.join(self._target, path.relative_to(self._folder))
                    self._filesystem.create_dir(posixpath.dirname(target))
                    files.copy_file(None, str(path), self._filesystem, target)
                    self._sent[path] = version
        except OSError as error:
            print(
                f"The trial's files stay in {self._folder}, as they cannot be copied: {error}",
                file=sys.stderr,
            )
            return False
        return True

    def finish(self) -> None:
        if self.send():
            shutil.rmtree(self._folder, ignore_errors=True)

    def _versions(self) -> dict[Path, tuple[int, int]]:
        paths = [Path(parent, name) for parent, _, names in os.walk(self._folder) for name in names]
        found = {path: path.lstat() for path in paths}
        return {path: (it.st_size, it.st_ctime_ns) for path, it in found.items() if stat.S_ISREG(it.st_mode)}


def rescue(folder: str, storage: RunStorage) -> None:
    """Runs on the node of a trial whose process ended before it had stored its files."""
    Artifacts(folder, storage).finish()
