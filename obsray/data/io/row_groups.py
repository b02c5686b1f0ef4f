"""What a Parquet footer says of the values in each row group."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from obsray.data.blocks import types

_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def leaves(metadata: pq.FileMetaData, names: Sequence[str]) -> dict[str, int]:
    """The places of those of these columns that are not nested."""
    found = (metadata.schema.column(index) for index in range(metadata.num_columns))
    return {
        leaf.name: index for index, leaf in enumerate(found) if leaf.path == leaf.name and leaf.name in names
    }


def _ends(statistics: Any, kind: pa.DataType) -> pa.Array:
    with contextlib.suppress(ValueError, TypeError, ArithmeticError, pa.ArrowException):
        if statistics is None or not statistics.has_min_max:
            pass
        elif pa.types.is_timestamp(kind):
            if _UNITS.get(json.loads(statistics.logical_type.to_json()).get("timeUnit")) == kind.unit:
                return pa.array([statistics.min_raw, statistics.max_raw], kind)
        elif types.is_number(kind) or types.is_text(kind) or pa.types.is_decimal(kind) or kind == pa.date32():
            low, high = statistics.min, statistics.max
            # Some writers put NaN there.
            if low <= high:
                return pa.array([low, high], kind)
    return pa.nulls(2, kind)


def bounds(metadata: pq.FileMetaData, groups: Sequence[int], kinds: Mapping[str, pa.DataType]) -> pa.Table:
    """A row for each group, as `analysis.may_match` takes them."""
    found = {"group": pa.array(groups, pa.int64())}
    for name, leaf in leaves(metadata, list(kinds)).items():
        ends = [_ends(metadata.row_group(group).column(leaf).statistics, kinds[name]) for group in groups]
        found[f"min:{name}"], found[f"max:{name}"] = (
            pa.concat_arrays([e[i : i + 1] for e in ends]) for i in (0, 1)
        )
    return pa.table(found)


def with_few_values(metadata: pq.FileMetaData, group: int, names: Sequence[str]) -> list[str]:
    """Those of these columns that the group stores as a small dictionary."""
    about = metadata.row_group(group)
    chunks = {name: about.column(leaf) for name, leaf in leaves(metadata, names).items()}
    return [
        name
        for name, chunk in chunks.items()
        if chunk.has_dictionary_page and chunk.total_uncompressed_size < 3 * about.num_rows
    ]


def sizes(metadata: pq.FileMetaData) -> dict[str, int]:
    """About how many bytes each column of the first row group takes in memory."""
    found: dict[str, int] = {}
    for index in range(metadata.num_columns if metadata.num_row_groups else 0):
        chunk = metadata.row_group(0).column(index)
        leaf = metadata.schema.column(index)
        name = leaf.name if leaf.name == leaf.path else leaf.path.partition(".")[0]
        found[name] = found.get(name, 0) + max(chunk.total_uncompressed_size, 8 * chunk.num_values)
    return found
