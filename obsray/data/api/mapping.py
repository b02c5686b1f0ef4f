"""Transformations of each block by itself.

Where a method takes `**options`, they are `compute`, `concurrency`, and the resources of each task
or actor: `num_cpus`, `num_gpus`, `memory`, `resources` and the like. Those that take a function also
take `fn_args` and `fn_kwargs`, and for a class `fn_constructor_args` and `fn_constructor_kwargs`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from obsray.data import arguments, compute, seeds
from obsray.data.blocks import batches
from obsray.data.expressions import Expr, parsing
from obsray.data.expressions.tree import Unnest
from obsray.data.plan import nodes
from obsray.data.runs.base import Base
from obsray.data.work import drawing, stages, udf_stages
from obsray.data.work.udf_stages import Function, user_function

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset


class BlockMethods(Base):
    def _then(self, stage: stages.Stage, how: compute.Compute) -> "Dataset":
        return self._derive(nodes.Map((self._plan,), stage, how))

    def _computing(
        self, exprs: Sequence[Expr], make: Callable[..., stages.Stage], options: Mapping[str, Any]
    ) -> "Dataset":
        """`make` gets the expressions, in which whatever is drawn has become a column."""
        draws, exprs = drawing.lowered(exprs)
        plan = self._plan
        for draw in draws:
            plan = nodes.Map((plan,), draw)
        plan = nodes.Map((plan,), make(*exprs), compute.resolve(**options))
        return self._derive(nodes.Map((plan,), drawing.Forget([d.column for d in draws])) if draws else plan)

    def map(self, fn: Function, **options: Any) -> "Dataset":
        """Replace each row, a dict, with `fn(row)`."""
        udf, how = user_function(fn, options)
        return self._then(udf_stages.MapRows(udf), how)

    def flat_map(self, fn: Function, **options: Any) -> "Dataset":
        """Replace each row with the rows that `fn(row)` returns or yields."""
        udf, how = user_function(fn, options)
        return self._then(udf_stages.FlatMap(udf), how)

    def filter(self, fn: Function | None = None, expr: str | Expr | None = None, **options: Any) -> "Dataset":
        """Keep the rows for which `fn(row)` or `expr`, such as `"age > 30"`, is true. `expr` is quicker."""
        if (fn is None) == (expr is None):
            raise ValueError("give exactly one of fn and expr")
        if fn is not None:
            udf, how = user_function(fn, options)
            return self._then(udf_stages.FilterRows(udf), how)
        condition = parsing.parse(expr) if isinstance(expr, str) else expr
        if not isinstance(condition, Expr):
            raise TypeError(f"expr must be text or an expression made with col(), not {type(expr).__name__}")
        return self._computing([condition], stages.Where, options)

    def map_batches(
        self,
        fn: Function,
        *,
        batch_size: int | str | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        udf_modifying_row_count: bool = True,
        **options: Any,
    ) -> "Dataset":
        """Replace each batch with what `fn(batch)` returns or yields. Without `batch_size` it is a block.

        A batch is a dict of numpy arrays, a pandas DataFrame or a pyarrow Table. Its arrays are
        read-only views of shared memory, unless `zero_copy_batch` is false.
        """
        size = (
            None if batch_size in ("default", "auto") else arguments.optional_whole("batch_size", batch_size)
        )
        udf, how = user_function(fn, options)
        stage = udf_stages.MapBatches(udf, batches.check_format(batch_format), not zero_copy_batch, size)
        stage.keeps_rows = not udf_modifying_row_count
        return self._then(stage, how)

    def add_column(
        self, col: str, fn: Function, *, batch_format: str | None = "pandas", **options: Any
    ) -> "Dataset":
        """Add or replace a column with the values that `fn(batch)` returns."""
        udf, how = user_function(fn, options)
        return self._then(udf_stages.AddColumn(udf, col, batches.check_format(batch_format)), how)

    def with_column(self, column_name: str, expr: Expr, **options: Any) -> "Dataset":
        """Add or replace a column with an expression, such as `col("price") * 2`."""
        if not isinstance(expr, Expr):
            raise TypeError(f"expr must be made with col() or lit(), not be a {type(expr).__name__}")
        return self._computing([expr], lambda value: stages.WithColumn(column_name, value), options)

    def with_columns(self, exprs: Mapping[str, Expr] | Unnest, *more_exprs: Any, **options: Any) -> "Dataset":
        """Add or replace several columns, computed from the old ones. `unnest` adds a struct's fields."""
        values: list[tuple[str | None, Expr]] = []
        for some in (exprs, *more_exprs):
            values += [(None, some.expr)] if isinstance(some, Unnest) else dict(some).items()
        if not all(isinstance(value, Expr) for _, value in values):
            raise TypeError("each value of exprs must be made with col() or lit()")
        names, given = [name for name, _ in values], [value for _, value in values]
        return self._computing(
            given, lambda *each: stages.WithColumns(list(zip(names, each, strict=True))), options
        )

    def shuffle_batches(
        self,
        batch_size: int | None = None,
        *,
        seed: int | seeds.RandomSeedConfig | None = None,
        **options: Any,
    ) -> "Dataset":
        """Put the rows of each batch, or without a size of each block, in a random order. No row leaves its batch."""
        size = arguments.optional_whole("batch_size", batch_size)
        return self._then(stages.ShuffleBatches(size, seeds.checked(seed)), compute.resolve(**options))

    def select_columns(self, cols: str | Sequence[str], **options: Any) -> "Dataset":
        return self._then(stages.Select(arguments.names("cols", cols)), compute.resolve(**options))

    def drop_columns(self, cols: str | Sequence[str], **options: Any) -> "Dataset":
        dropped = arguments.names("cols", cols) if cols else []
        if isinstance(self._plan, nodes.Read) and (schema := self._plan.source.schema()):
            # Knowing the other columns lets the read skip these.
            kept = [name for name in schema.names if name not in dropped]
            if kept and len(kept) + len(dropped) == len(schema):
                return self.select_columns(kept, **options)
        return self._then(stages.Drop(dropped), compute.resolve(**options))

    def rename_columns(self, names: Mapping[str, str] | Sequence[str], **options: Any) -> "Dataset":
        """`names` maps old names to new ones, or lists a new name for every column."""
        arguments.names("names", list(names.values()) if isinstance(names, Mapping) else names)
        return self._then(stages.Rename(names), compute.resolve(**options))

    def random_sample(
        self, fraction: float, *, seed: int | seeds.RandomSeedConfig | None = None
    ) -> "Dataset":
        """Keep each row with that probability."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}")
        return self._then(stages.Sample(fraction, seeds.checked(seed)), compute.Compute())

    def limit(self, limit: int) -> "Dataset":
        """The first rows. What comes before stops as soon as they are there."""
        return self._derive(nodes.Limit((self._plan,), arguments.whole("limit", limit, 0)))
