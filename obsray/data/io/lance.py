"""Lance datasets, through the `lance` library."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from obsray.data import extras
from obsray.data.blocks import tables
from obsray.data.blocks.tables import Chunk
from obsray.data.exceptions import ReadError
from obsray.data.io import files
from obsray.data.io.source import ReadRequest, Source, no_rows
from obsray.data.work.pieces import Work

_OF_WHOLE_DATASET = ("limit", "offset", "nearest", "full_text_query", "order_by", "fragments")
"""Options of a scanner that mean something else for each fragment than for all together."""
_KEEPING_ROWS = {"columns", "batch_size", "with_row_id", "with_row_address"}


def _opened(uri: str, version: Any, storage: Mapping[str, str] | None) -> Any:
    try:
        return extras.load("lance", "lance").dataset(uri, version, storage_options=storage)
    except (ValueError, OSError) as error:
        raise ReadError(f"{uri}: {error}") from None


class LanceSource(Source):
    """One version of a dataset. Each task reads some of its fragments."""

    name = "ReadLance"

    def __init__(
        self, uri: str, version: Any, storage: Mapping[str, str] | None, options: Mapping[str, Any]
    ) -> None:
        dataset = _opened(uri, version, storage)
        self._where = uri, dataset.version, storage
        self._options = {name: value for name, value in options.items() if value is not None}
        self._schema = dataset.scanner(**self._options).projected_schema.remove_metadata()
        self._fragments = [fragment.fragment_id for fragment in dataset.get_fragments()]
        self._rows: int = dataset.count_rows()
        self._is_whole = any(name in self._options for name in _OF_WHOLE_DATASET)

    def schema(self) -> pa.Schema:
        return self._schema

    def rows(self) -> int | None:
        return self._rows if self._options.keys() <= _KEEPING_ROWS else None

    def rows_at_least(self) -> int:
        return self._rows

    def works(self, request: ReadRequest) -> list[Work]:
        if not self._fragments:
            return [Work(functools.partial(no_rows, self._schema))]
        options, schema = self._options, self._schema
        if options.keys() <= {"filter", "batch_size"} and not any("." in n or "`" in n for n in schema.names):
            schema = pa.schema([schema.field(name) for name in files.pruned(schema.names, request.columns)])
            options = {**options, "columns": schema.names}
        read = functools.partial(_read, self._where, options, schema)
        if self._is_whole:
            return [Work(functools.partial(read, None))]
        cuts = tables.even_cuts(len(self._fragments), min(len(self._fragments), request.blocks))
        return [Work(functools.partial(read, self._fragments[a:b])) for a, b in itertools.pairwise(cuts)]


def _read(
    where: tuple[str, int, Any],
    options: Mapping[str, Any],
    schema: pa.Schema,
    fragments: Sequence[int] | None,
    _: list[Chunk],
) -> Iterator[Chunk]:
    dataset = _opened(*where)
    chosen = {} if fragments is None else {"fragments": list(map(dataset.get_fragment, fragments))}
    yield Chunk(tables.empty(schema))
    # In order, so that a task which runs again gives the same blocks.
    for batch in dataset.scanner(**{**options, **chosen, "scan_in_order": True}).to_batches():
        yield Chunk(tables.conform(pa.Table.from_batches([batch]), schema), (where[0],))
