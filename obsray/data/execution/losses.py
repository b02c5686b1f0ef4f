"""What an execution may leave out: bad rows, which it keeps in Parquet files, and errored blocks."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa

from obsray.data.context import DataContext
from obsray.data.exceptions import ExecutionError
from obsray.data.execution.bisection import BadRow
from obsray.data.io import paths, storage

_SCHEMA = pa.schema([(name, pa.large_string() if name == "row" else pa.string()) for name in BadRow._fields])
_HELD_BYTES = 16 << 20


class Losses:
    """Counts them against the limits. Each unit's are kept apart, as a resumed write may redo the unit."""

    def __init__(self, context: DataContext, name: str | None = None, keeps_rows: bool = True) -> None:
        self._context = context
        self._name = name or f"{time.time_ns() // 1000:014x}{os.urandom(3).hex()}"
        self.bad_rows = self.errored_blocks = 0
        self._of_unit: dict[int | None, list[int]] = defaultdict(lambda: [0, 0])
        self._held: dict[int | None, list[BadRow]] = defaultdict(list)
        self._held_bytes = 0
        self._earlier: dict[str, list[str]] = defaultdict(list)
        self._folder = (
            paths.locate(context.bad_rows_path) if context.bad_rows_path is not None and keeps_rows else None
        )
        if self._folder and self._folder[0].get_file_info(self._folder[1]).is_file:
            raise NotADirectoryError(
                f"DataContext.bad_rows_path must be a folder, and {self._folder[1]} is a file"
            )

    def may_drop_block(self, unit: int | None) -> bool:
        if 0 <= self._context.max_errored_blocks <= self.errored_blocks:
            return False
        self.errored_blocks += 1
        self._of_unit[unit][1] += 1
        return True

    def add(self, rows: Sequence[BadRow], unit: int | None) -> None:
        self._held[unit] += rows
        self._of_unit[unit][0] += len(rows)
        self.bad_rows += len(rows)
        self._held_bytes += sum(len(row.row) for row in rows)
        if self._held_bytes > _HELD_BYTES:
            self.flush()
        most = self._context.max_bad_rows
        if most is not None and 0 <= most < self.bad_rows:
            last = rows[-1]
            raise ExecutionError(
                f"more than {most} rows failed (DataContext.max_bad_rows); they are in "
                f"{self._context.bad_rows_path}. The last, in {last.operator}"
                f"{f' from {last.path}' if last.path else ''}: {last.error}"
            )

    def close_units(self, units: Sequence[int]) -> tuple[int, int]:
        """Write their bad rows. Returns how many they had, and how many errored blocks."""
        for unit in units:
            self._delete_earlier(str(unit))
            self._write(unit)
        counts = [self._of_unit.pop(unit, [0, 0]) for unit in units]
        return sum(count[0] for count in counts), sum(count[1] for count in counts)

    def flush(self) -> None:
        for unit in list(self._held):
            self._write(unit)
        self._held_bytes = 0

    def _write(self, unit: int | None) -> None:
        if (rows := self._held.pop(unit, None)) and self._folder is not None:
            import pyarrow.parquet as pq

            filesystem, folder = self._folder
            buffer = pa.BufferOutputStream()
            pq.write_table(pa.Table.from_pylist([row._asdict() for row in rows], _SCHEMA), buffer)
            name = f"{self._name}_{'x' if unit is None else unit}_{os.urandom(4).hex()}.parquet"
            storage.make_folder(filesystem, folder)
            storage.put(filesystem, f"{folder}/{name}", buffer.getvalue())

    def forget_all_but(self, units: Sequence[int]) -> None:
        """Delete what earlier runs of this write set aside for the inputs that are computed again."""
        if self._folder is not None:
            for entry in storage.entries(*self._folder):
                write, _, rest = entry.base_name.partition("_")
                if write == self._name:
                    self._earlier[rest.partition("_")[0]].append(entry.path)
        for unit in self._earlier.keys() - map(str, units):
            self._delete_earlier(unit)

    def _delete_earlier(self, unit: str) -> None:
        for path in self._earlier.pop(unit, ()):
            assert self._folder is not None
            storage.delete(self._folder[0], path)
