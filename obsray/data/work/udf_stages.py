"""Stages that call a function of the user's. None calls it on an empty batch."""

import asyncio
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from obsray.data import compute
from obsray.data.blocks import batches, keys, snapshots, tables
from obsray.data.blocks.batches import Row
from obsray.data.work.stages import Stage

_ROWS_AT_ONCE = 1024

Keep = Callable[[Any], Any]


class Udf:
    """A function, or a class of which each actor makes one instance, with its extra arguments."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        constructor_args: Iterable[Any] | None = None,
        constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or a class, not {type(fn).__name__}")
        if (constructor_args or constructor_kwargs) and not inspect.isclass(fn):
            raise ValueError("fn_constructor_args and fn_constructor_kwargs are for a class")
        self.name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._fn: Any = fn
        self._args, self._kwargs = tuple(args or ()), dict(kwargs or {})
        self._constructor = tuple(constructor_args or ()), dict(constructor_kwargs or {})
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self) -> None:
        if inspect.isclass(self._fn):
            args, kwargs = self._constructor
            self._fn = self._fn(*args, **kwargs)

    def each(self, values: Iterable[Any], keep: Keep = lambda result: result) -> list[Any]:
        """The function's result for each value. An async function gets them all at once.

        A function may change and give again what it gave before. So `keep` makes what is kept of each
        result, or of each item that it yields, before the function goes on.
        """
        calls = (self._fn(value, *self._args, **self._kwargs) for value in values)
        first = list(itertools.islice(calls, 1))
        if first and (inspect.isawaitable(first[0]) or inspect.isasyncgen(first[0])):
            self._loop = self._loop or asyncio.new_event_loop()
            return self._loop.run_until_complete(_finish_all([*first, *calls], keep))
        return [keep(one) if type(one) is dict else _kept(one, keep) for one in itertools.chain(first, calls)]

    def __call__(self, value: Any) -> Any:
        return self.each([value])[0]


def _kept(result: Any, keep: Keep) -> Any:
    return map(keep, result) if hasattr(result, "__next__") else keep(result)


async def _finish_all(results: list[Any], keep: Keep) -> list[Any]:
    async def finish(result: Any) -> Any:
        if inspect.isasyncgen(result):
            return iter([keep(item) async for item in result])
        return _kept(await result, keep)

    return await asyncio.gather(*map(finish, results))


def _in_lists(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while some := list(itertools.islice(items, size)):
        yield some


class UdfStage(Stage):
    """A stage that calls a user's function, or an instance of a user's class."""

    kind: str
    calls_user = True
    has_schema = False

    def __init__(self, udf: Udf) -> None:
        self.udf = udf
        self.name = f"{self.kind}({udf.name})"

    def load(self) -> None:
        self.udf.load()

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        for table in blocks:
            if len(table):
                yield from self.transform(table)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        raise NotImplementedError


def _rows_as_they_are(result: Any) -> Any:
    if type(result) is dict or isinstance(result, Mapping):
        return snapshots.of_row(result)
    if isinstance(result, Iterable) and not isinstance(result, str | bytes):
        return [snapshots.of_row(row) if isinstance(row, Mapping) else row for row in result]
    return result


class MapRows(UdfStage):
    kind = "Map"
    keeps_rows = row_by_row = True

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        # Few rows at first: the function may make each of them large, by decoding an image for instance.
        results, size = self._results(table), 16
        while rows := list(itertools.islice(results, size)):
            for row in rows:
                if not isinstance(row, dict):
                    raise TypeError(
                        f"it gave {type(row).__name__}, where a row is a dict such as {{'item': x}}"
                    )
            made = batches.from_rows(rows, table)
            size = max(1, min(4 * _ROWS_AT_ONCE, (4 << 20) * len(made) // max(1, made.nbytes)))
            yield made

    def _results(self, table: pa.Table) -> Iterator[Row]:
        for rows in _in_lists(batches.to_rows(table), 32):
            yield from self.udf.each(rows, _rows_as_they_are)


class FlatMap(MapRows):
    kind = "FlatMap"
    keeps_rows = False

    def _results(self, table: pa.Table) -> Iterator[Row]:
        for rows in super()._results(table):
            if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
                raise TypeError(f"it returned {type(rows).__name__}, where flat_map expects a list of rows")
            yield from rows


class FilterRows(UdfStage):
    kind = "Filter"
    row_by_row = has_schema = True

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        for table in blocks:
            lists = _in_lists(batches.to_rows(table), _ROWS_AT_ONCE)
            keep = [bool(answer) for rows in lists for answer in self.udf.each(rows)]
            yield tables.where(table, pa.array(keep)) if keep else table


class MapBatches(UdfStage):
    """Replaces each batch with what the function returns or yields."""

    kind = "MapBatches"

    def __init__(self, udf: Udf, batch_format: str, writable: bool, batch_size: int | None = None) -> None:
        super().__init__(udf)
        self.batch_format = batch_format
        self.writable = writable
        self.batch_size = batch_size

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        batch = batches.to_batch(table, self.batch_format, writable=self.writable)
        origins = batches.Origins(table, batch)
        (result,) = self.udf.each([batch], lambda made: batches.from_batch(made, origins))
        yield from result if isinstance(result, Iterator) else [result]


class MapGroups(MapBatches):
    """Its blocks are sorted by the keys, and no group is in two of them."""

    kind = "MapGroups"
    needs_whole_blocks = True

    def __init__(self, udf: Udf, batch_format: str, writable: bool, by: Sequence[str]) -> None:
        super().__init__(udf, batch_format, writable)
        self.by = by

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        for start, stop in itertools.pairwise(keys.run_edges(table, self.by)):
            yield from super().transform(table.slice(start, stop - start))


class AddColumn(UdfStage):
    """Adds a column that the function computes from each batch."""

    kind = "AddColumn"
    keeps_rows = True

    def __init__(self, udf: Udf, column: str, batch_format: str) -> None:
        super().__init__(udf)
        self.column = column
        self.batch_format = batch_format

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        batch = batches.to_batch(table, self.batch_format)
        origins = batches.Origins(table, batch)
        values = self.udf(batch)
        if self.batch_format == "pandas":
            import pandas as pd

            # As `frame[name] = values` does: align a Series, repeat a scalar.
            if isinstance(values, pd.Series) and len(values) == len(table) and values.index.is_unique:
                values = values.sort_index()
            elif pd.api.types.is_scalar(values):
                values = [values] * len(table)
        column = batches.to_column(self.column, values, origins)
        if len(column) != len(table):
            raise ValueError(f"it returned {len(column)} values for {len(table)} rows")
        yield tables.with_column(table, self.column, column)


Function = Callable[..., Any]


def user_function(fn: Function, options: dict[str, Any]) -> tuple[Udf, compute.Compute]:
    extra = [
        options.pop(name, None)
        for name in ("fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")
    ]
    return Udf(fn, *extra), compute.resolve(fn, **options)
