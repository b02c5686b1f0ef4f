"""Stages: what is done to the blocks inside one task. These run no code of the user's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data import seeds
from obsray.data.blocks import columns, keys, tables
from obsray.data.exceptions import SchemaError
from obsray.data.expressions import Expr

Needed = frozenset[str] | None
"""The columns that are used further on; `None` for all."""


class Stage:
    """One transformation of blocks. A task runs several in a row."""

    name: str
    batch_size: int | None = None
    """If set, `run` gets tables of this many rows."""
    keeps_rows = False
    """One row out for each row in, so that a limit may move before it."""
    calls_user = False
    """Its result's schema is unknown until it has run, and it may be slow for each row."""
    evaluates = False
    """It computes expressions, which may fail on some values."""
    holds_user_code = False
    row_by_row = False
    needs_whole_blocks = False
    has_schema = True
    """Running it on an empty table gives its result's schema."""
    seeded = False
    stands_alone = False
    """It cannot share a task with the stages before it."""
    follows = False
    """The optimiser added it, and it runs wherever the stage before it does."""
    hidden = False
    """It is left out of its operator's name."""
    writes = False
    """It gives one small table that lists files, with the `rows` and `bytes` that went into each."""

    @property
    def may_fail_on_a_row(self) -> bool:
        """With `bad_rows_path` it sets such a row aside, even if it `keeps_rows` otherwise."""
        return self.calls_user or self.evaluates

    @property
    def gathers(self) -> bool:
        """A table that it gives may hold rows of any table that it got, and not only of the last."""
        return not self.has_schema and not self.calls_user

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        for table in blocks:
            yield self.apply(table) if table.num_columns else table

    def apply(self, table: pa.Table) -> pa.Table:
        raise NotImplementedError

    def details(self) -> str:
        """Its arguments, for `explain()`."""
        return ""

    def needs(self, needed: Needed) -> Needed:
        """The input columns from which it can make the `needed` ones."""
        return None

    def with_seed(self, seed: int) -> "Stage":
        """The stage for one execution, all of whose retries then draw the same numbers."""
        return self

    def load(self) -> None:
        """Do the set-up that an actor does once."""


class Select(Stage):
    """Keeps some columns."""

    name = "Select"
    keeps_rows = True

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def apply(self, table: pa.Table) -> pa.Table:
        tables.require(table.schema, self.names)
        return table.select(self.names)

    def details(self) -> str:
        return ", ".join(self.names)

    def needs(self, needed: Needed) -> Needed:
        return frozenset(self.names)


class Drop(Select):
    name = "Drop"

    def apply(self, table: pa.Table) -> pa.Table:
        tables.require(table.schema, self.names)
        if len(self.names) == table.num_columns:
            raise SchemaError(f"dropping {self.names} would leave no column")
        return table.drop_columns(self.names)

    def needs(self, needed: Needed) -> Needed:
        return needed.union(self.names) if needed else None


class Conform(Stage):
    """Gives every block these columns, with nulls for those that it lacks."""

    name = "Conform"
    keeps_rows = True

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def apply(self, table: pa.Table) -> pa.Table:
        return tables.conform(table, self.schema)


class Rename(Stage):
    """Renames columns."""

    name = "Rename"
    keeps_rows = True

    def __init__(self, names: Mapping[str, str] | Sequence[str]) -> None:
        self.names = names

    def apply(self, table: pa.Table) -> pa.Table:
        if isinstance(self.names, Mapping):
            tables.require(table.schema, self.names)
            names = [self.names.get(name, name) for name in table.column_names]
        else:
            names = list(self.names)
        if len(names) != table.num_columns or len(set(names)) < len(names):
            raise SchemaError(f"the columns {table.column_names} cannot be given the names {names}")
        return table.rename_columns(names)

    def needs(self, needed: Needed) -> Needed:
        if needed is None or not isinstance(self.names, Mapping):
            return None
        return needed.difference(self.names.values()).union(self.names)


class Keep(Select):
    """Leaves out the columns that nothing uses further on."""

    name = "Keep"
    follows = hidden = True

    def apply(self, table: pa.Table) -> pa.Table:
        return _only(table, frozenset(self.names))


def _only(table: pa.Table, names: Needed) -> pa.Table:
    """One column always stays, since it holds the number of rows."""
    return table if names is None else table.select([n for n in table.column_names if n in names] or [0])


class Decode(Stage):
    """Gives text its own type again, after a reader gave it as a dictionary."""

    name = "Decode"
    keeps_rows = follows = hidden = True

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def apply(self, table: pa.Table) -> pa.Table:
        for field in self.schema:
            if field.name in table.column_names:
                table = tables.with_column(
                    table, field.name, tables.cast(field.name, table[field.name], field.type)
                )
        return table


class Where(Stage):
    """Keeps the rows for which an expression is true."""

    name = "Filter"
    evaluates = True

    def __init__(self, condition: Expr, used: Needed = None) -> None:
        self.condition = condition
        self.used = used
        self.calls_user = condition.calls_user

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        for table in blocks:
            yield self.apply(table) if len(table) or (table.num_columns and not self.calls_user) else table

    def apply(self, table: pa.Table) -> pa.Table:
        return tables.where(_only(table, self.used), self.condition.evaluate(table))

    def details(self) -> str:
        return repr(self.condition)

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else needed | self.condition.columns


class WithColumn(Stage):
    """Adds or replaces a column with an expression's values."""

    name = "WithColumn"
    keeps_rows = evaluates = True

    def __init__(self, column: str, value: Expr) -> None:
        self.column = column
        self.value = value
        self.calls_user = value.calls_user
        self.has_schema = not value.calls_user

    def apply(self, table: pa.Table) -> pa.Table:
        if self.calls_user and not len(table):
            return tables.nothing()
        return tables.with_column(table, self.column, self.value.evaluate(table))

    def details(self) -> str:
        return f"{self.column} = {self.value!r}"

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else (needed - {self.column}) | self.value.columns


class WithColumns(Stage):
    """Adds or replaces several columns, each computed from the columns as they were before."""

    name = "WithColumns"
    keeps_rows = evaluates = True

    def __init__(self, values: Sequence[tuple[str | None, Expr]]) -> None:
        """An expression without a name gives a column for each field of its struct."""
        self.values = values
        self.calls_user = any(value.calls_user for _, value in values)
        self.has_schema = not self.calls_user

    def apply(self, table: pa.Table) -> pa.Table:
        if self.calls_user and not len(table):
            return tables.nothing()
        for name, column in [(name, value.evaluate(table)) for name, value in self.values]:
            if name is None and not pa.types.is_struct(column.type):
                raise SchemaError(f"unnest() needs a struct, and got {column.type}")
            pairs = (
                [(name, column)]
                if name is not None
                else zip(column.type.names, column.flatten(), strict=True)
            )
            for own, values in pairs:
                table = tables.with_column(table, own, values)
        return table

    def details(self) -> str:
        return ", ".join(f"{name or '*'} = {value!r}" for name, value in self.values)

    def needs(self, needed: Needed) -> Needed:
        if needed is None or any(name is None for name, _ in self.values):
            return None
        return needed.difference(name for name, _ in self.values).union(
            *(value.columns for _, value in self.values)
        )


class Head(Stage):
    """Ends a task once it alone has given as many rows as a later limit lets through."""

    name = "Head"
    follows = hidden = True

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        left = self.rows
        for table in blocks:
            yield table.slice(0, left)
            left -= len(table)
            if left <= 0:
                return

    def needs(self, needed: Needed) -> Needed:
        return needed


class TopK(Stage):
    """Keeps those of a task's rows that could be among the first of a sort."""

    name = "TopK"
    has_schema = False
    follows = True

    def __init__(self, order: keys.Order, rows: int) -> None:
        self.order = order
        self.rows = rows

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        held: list[pa.Table] = []
        count = 0
        for table in blocks:
            held.append(self._candidates(table))
            count += len(held[-1])
            if count > 4 * self.rows + 1024 or len(held) > 256:
                held = [self._first(tables.concat(held))]
                count = len(held[0])
        if held:
            yield self._first(tables.concat(held))

    def _candidates(self, table: pa.Table) -> pa.Table:
        """The rows whose first key is no worse than the k-th best. Arrow finds that one without a sort."""
        name, direction = self.order[0]
        if len(table) <= 2 * self.rows or name not in table.column_names:
            return table
        key = columns.single(keys.of(table, [name]).column(0))
        known = key.filter(pc.invert(pc.is_null(key, nan_is_null=True)))
        if len(known) >= self.rows:
            with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError):
                edge = known[pc.select_k_unstable(known, self.rows, [("", direction)])[-1].as_py()]
                compare = pc.less_equal if direction == "ascending" else pc.greater_equal
                return tables.where(table, compare(key, edge))
        return table

    def _first(self, table: pa.Table) -> pa.Table:
        # A key that these blocks lack is null in all their rows. If every block lacks it, the sort says so.
        order = [key for key in self.order if key[0] in table.column_names]
        return (keys.sort(table, order) if order else table).slice(0, self.rows)

    def details(self) -> str:
        return f"{self.rows} by {keys.describe(self.order)}"

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else needed.union(name for name, _ in self.order)


class Sample(Stage):
    """Keeps each row with a given probability."""

    name = "RandomSample"
    seeded = True

    def __init__(self, fraction: float, seed: seeds.Seed) -> None:
        self.fraction = fraction
        self.seed = seed

    def with_seed(self, seed: int) -> Stage:
        return Sample(self.fraction, seeds.for_execution(self.seed, seed))

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        random = np.random.default_rng([self.seed if isinstance(self.seed, int) else 0, task])
        for table in blocks:
            yield tables.take(table, np.flatnonzero(random.random(len(table)) < self.fraction))

    def needs(self, needed: Needed) -> Needed:
        return needed


class ShuffleBatches(Stage):
    """Puts the rows of each batch in a random order."""

    name = "ShuffleBatches"
    seeded = True

    def __init__(self, batch_size: int | None, seed: seeds.Seed) -> None:
        self.batch_size = batch_size
        self.seed = seed

    def with_seed(self, seed: int) -> Stage:
        return ShuffleBatches(self.batch_size, seeds.for_execution(self.seed, seed))

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        random = np.random.default_rng([self.seed if isinstance(self.seed, int) else 0, task])
        for table in blocks:
            yield tables.take(table, random.permutation(len(table))) if len(table) else table

    def needs(self, needed: Needed) -> Needed:
        return needed
