"""Puts each row on the training or the test side by its values alone.

The two sides are separate executions, which may cut and order the rows differently, and may find other
types for a column, such as floats in place of whole numbers. None of that may move a row.
"""

import datetime as dt
import decimal
import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from obsray.data.blocks import casting, columns, digests, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.work.stages import Needed, Stage


class Side(Stage):
    """Keeps the rows of one side, by a hash of one column or else of the whole row."""

    name = "Split"

    def __init__(self, is_test: bool, test_size: float, column: str | None, seed: int, earlier: int) -> None:
        """`earlier`: how many splits chose these rows by the same hash, which would keep them all on one side."""
        self.is_test = is_test
        self.test_size = test_size
        self.column = column
        self.seed = digests.of_text((seed, earlier)) if earlier else seed
        self.salt = earlier.to_bytes(8)

    def apply(self, table: pa.Table) -> pa.Table:
        names = table.column_names if self.column is None else [self.column]
        tables.require(table.schema, names)
        # Python objects may look different in each process.
        used = table.select([name for name in names if not types.holds_pickles(table[name].type)])
        if not used.num_columns:
            raise SchemaError(f"rows cannot be split by Python objects alone, as in the columns {names}")
        hashes = _of_rows(used, self.seed) if self.column is None else _of_keys(used.column(0), self.salt)
        is_test = hashes >= np.uint64(min(int((1 - self.test_size) * 2**64), 2**64 - 1))
        return tables.take(table, np.flatnonzero(is_test == self.is_test))

    def details(self) -> str:
        return f"{'test' if self.is_test else 'train'}, by {self.column or 'the whole row'}"

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None or self.column is None else needed | {self.column}


def _plain(value: Any) -> Any:
    """One form for values that differ only in the type of their column."""
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return sorted(((str(k), _plain(v)) for k, v in value.items() if _plain(v) is not None), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    if isinstance(value, decimal.Decimal):
        return format(value.normalize(), "f")
    if isinstance(value, dt.datetime) and value.tzinfo:
        return str(value.astimezone(dt.UTC))
    return value if value is None or isinstance(value, int | bytes) else str(value)


def _of_keys(column: pa.ChunkedArray, salt: bytes) -> NDArray[np.uint64]:
    """For text and whole numbers and a salt of zeros this is Ray's rule, so a program that moves keeps its test set."""
    texts = (str(_plain(value)).encode() for value in columns.to_values(column))
    return np.frombuffer(
        b"".join(hashlib.blake2b(text, digest_size=8, salt=salt).digest() for text in texts), ">u8"
    )


def _of_rows(table: pa.Table, seed: int) -> NDArray[np.uint64]:
    total = np.zeros(len(table), np.uint64)
    for name, column in zip(table.column_names, table.columns, strict=True) if len(table) else ():
        hashes, present = _of_values(casting.computable(column))
        # A null counts as a column that is not there.
        total += np.where(present, _mixed(hashes ^ np.uint64(digests.of_text((name, seed)))), np.uint64(0))
    return _mixed(total + np.uint64(digests.of_text(seed)))


def _of_values(column: pa.ChunkedArray) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    present = columns.to_numpy(pc.invert(pc.is_null(column, nan_is_null=True)))
    if pa.types.is_integer(column.type):
        return columns.to_numpy(column.fill_null(0)).astype(np.uint64), present
    if pa.types.is_floating(column.type):
        floats = columns.to_numpy(column).astype(np.float64)
        whole = (np.abs(floats) < 2**63) & (floats == np.floor(floats))
        numbers = np.where(whole, floats, 0).astype(np.int64).view(np.uint64)
        return np.where(whole, numbers, floats.view(np.uint64)), present
    return np.fromiter(map(_of_value, columns.to_values(column)), np.uint64, len(column)), present


def _of_value(value: Any) -> int:
    if isinstance(value, np.ndarray | list):
        numbers = np.asarray(value) if isinstance(value, np.ndarray) else _as_numbers(value)
        if numbers is not None and numbers.dtype.kind in "biuf":
            value = np.nan_to_num(numbers.astype(np.float64) + 0.0).tobytes()
    return xxh3_64_intdigest(value if isinstance(value, bytes) else ascii(_plain(value)).encode())


def _as_numbers(items: list[Any]) -> NDArray[Any] | None:
    flat = all(item is None or isinstance(item, int | float) for item in items)
    return np.array(items, np.float64) if flat else None


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
