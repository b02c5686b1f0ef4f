"""Stages: what is done to the blocks inside one task. These run no code of the user's."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from obsray.data.blocks import tables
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
    row_by_row = False
    needs_whole_blocks = False
    has_schema = True
    """Running it on an empty table gives its result's schema."""
    seeded = False
    stands_alone = False
    """It cannot share a task with the stages before it."""
    writes = False
    """It gives one small table that lists files, with the `rows` and `bytes` that went into each."""

    @property
    def gathers(self) -> bool:
        """A table that it gives may hold rows of any table that it got, and not only of the last."""
        return not self.has_schema and not self.calls_user

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        for table in blocks:
            yield self.apply(table) if table.num_columns else table

    def apply(self, table: pa.Table) -> pa.Table:
        raise NotImplementedError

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


class Where(Stage):
    """Keeps the rows for which an expression is true."""

    name = "Filter"

    def __init__(self, condition: Expr) -> None:
        self.condition = condition

    def apply(self, table: pa.Table) -> pa.Table:
        return tables.where(table, self.condition.evaluate(table))

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else needed | self.condition.columns


class WithColumn(Stage):
    """Adds or replaces a column with an expression's values."""

    name = "WithColumn"
    keeps_rows = True

    def __init__(self, column: str, value: Expr) -> None:
        self.column = column
        self.value = value

    def apply(self, table: pa.Table) -> pa.Table:
        return tables.with_column(table, self.column, self.value.evaluate(table))

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else (needed - {self.column}) | self.value.columns


class Head(Stage):
    """Ends a task once it alone has given as many rows as a later limit lets through."""

    name = "Head"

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


class Sample(Stage):
    """Keeps each row with a given probability."""

    name = "RandomSample"
    seeded = True

    def __init__(self, fraction: float, seed: int | None) -> None:
        self.fraction = fraction
        self.seed = seed

    def with_seed(self, seed: int) -> Stage:
        return self if self.seed is not None else Sample(self.fraction, seed)

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        random = np.random.default_rng([self.seed or 0, task])
        for table in blocks:
            yield tables.take(table, np.flatnonzero(random.random(len(table)) < self.fraction))

    def needs(self, needed: Needed) -> Needed:
        return needed
