"""Tools for tests of writes that stop halfway."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from obsray import data
from tests.support.waiting import wait_until


def ids(folder, filesystem=None):
    """What a reader finds there. Listing is all that differs from pyarrow, and needs no cluster."""
    files = data.read_parquet(folder, filesystem=filesystem).input_files()
    return sorted(row for path in files for row in pq.ParquetFile(path).read()["id"].to_pylist())


def numbered_files(folder, count):
    folder.mkdir()
    for number in range(count):
        pq.write_table(
            pa.table({"id": range(10 * number, 10 * number + 10)}), folder / f"{number:03}.parquet"
        )


@dataclass
class Stopping:
    """A function that fails from some value on, until it is told to carry on. Then it notes what it computes."""

    folder: Path
    at: float
    column: str = "id"
    not_before: str = "*"
    """It fails only once a file in the folder matches this."""

    def __call__(self, batch):
        if (self.folder / "computed").exists():
            with (self.folder / "computed").open("a") as log:
                print(*batch["id"], file=log)
        elif batch[self.column].max() >= self.at:
            wait_until(lambda: any(self.folder.glob(self.not_before)))
            raise RuntimeError("the night is over")
        return batch

    def carry_on(self):
        (self.folder / "computed").touch()

    def computed(self):
        return (self.folder / "computed").read_text().split()


class Killed(BaseException):
    """Stands for the driver's death: no later change gets through either."""


class _Dying(pafs.FSSpecHandler):
    def __init__(self, changes, renames, error):
        super().__init__(LocalFileSystem())
        self._left, self._renames, self._error, self._pid = changes, renames, error, os.getpid()

    def get_type_name(self):
        return "fsspec+file" if self._renames else "bucket"

    def _change(self):
        self._left -= 1
        if self._left < 0 and os.getpid() == self._pid:
            raise self._error

    def move(self, source, target):
        assert self._renames, "an object store has no rename"
        self._change()
        os.rename(source, target)

    def open_output_stream(self, path, metadata):
        self._change()
        return super().open_output_stream(path, metadata)

    def delete_file(self, path):
        self._change()
        super().delete_file(path)

    def delete_dir(self, path):
        self._change()
        super().delete_dir(path)


def dying_at(changes, renames, error=Killed):
    """The local disk, which lets this process make only so many changes."""
    return pafs.PyFileSystem(_Dying(changes, renames, error))
