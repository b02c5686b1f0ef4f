"""Column expressions for `filter(expr=...)` and `with_column`, computed by Arrow."""

from obsray.data.datatype import DataType
from obsray.data.expressions.drawn import monotonically_increasing_id, random, uuid
from obsray.data.expressions.functions import pyarrow_udf, udf
from obsray.data.expressions.tree import Expr, col, lit, unnest

__all__ = [
    "DataType", "Expr", "col", "lit", "monotonically_increasing_id", "pyarrow_udf", "random", "udf", "unnest", "uuid",
]  # fmt: skip
