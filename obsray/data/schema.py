"""A dataset's columns and their types."""

import pyarrow as pa

from obsray.data.blocks.types import ObjectType, describe


class Schema:
    """The names and types of a dataset's columns."""

    def __init__(self, base_schema: pa.Schema) -> None:
        self.base_schema = base_schema

    @property
    def names(self) -> list[str]:
        return list(self.base_schema.names)

    @property
    def types(self) -> list[pa.DataType | type[object]]:
        """Arrow's types, and `object` for a column of other Python values."""
        return [object if isinstance(kind, ObjectType) else kind for kind in self.base_schema.types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and (self.names, self.types) == (other.names, other.types)

    def __repr__(self) -> str:
        rows = [
            ("Column", "Type"),
            ("------", "----"),
            *((f.name, describe(f.type)) for f in self.base_schema),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {kind}" for name, kind in rows)
