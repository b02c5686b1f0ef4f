"""Formats whose types are inferred from the values, and so may differ from file to file."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from obsray.data.blocks import tables
from obsray.data.blocks.types import describe
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.io import files
from obsray.data.io.source import ReadRequest
from obsray.data.work.pieces import Work
from obsray.data.work.stages import Needed

_SURVEYED_FILES = 16
_SURVEYED_BYTES = 64 << 10


class Agreement:
    """Is shown the files' schemas, and raises at one that does not go with the others."""

    def __init__(self, remedy: Callable[[str], str], headers: bool = False) -> None:
        self._remedy = remedy
        self._headers = headers
        self._columns: dict[str, tuple[pa.DataType, str]] = {}

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, kind) for name, (kind, _) in self._columns.items()])

    def __call__(self, file: str, schema: pa.Schema) -> None:
        if self._headers and self._columns and len(schema):
            self._check_names(file, schema.names)
        for name, kind in zip(schema.names, schema.types, strict=True):
            known, other = self._columns.get(name, (kind, file))
            try:
                common = tables.common_type(name, known, kind)
            except SchemaError:
                where = "earlier in it" if other == file else f"in {other}"
                raise ReadError(
                    f"{file}: the column {name!r} is {describe(kind)} here, but {describe(known)} {where}. "
                    f"{self._remedy(name)}"
                ) from None
            self._columns[name] = common, other if common == known else file

    def _check_names(self, file: str, names: list[str]) -> None:
        missing = {name.casefold(): name for name in self._columns if name not in names}
        for name in names:
            if name not in self._columns and (twin := missing.get(name.casefold())):
                raise ReadError(
                    f"{file}: its column {name!r} is {twin!r} in {self._columns[twin][1]}. Set column_names "
                    "with skip_rows=1 to name them alike, or read the files separately."
                )
        if not self._columns.keys() & names:
            other = next(iter(self._columns.values()))[1]
            raise ReadError(
                f"{file}: its columns {names} are none of those in {other}. Set column_names if the files "
                "have no header, or file_extensions if this one does not belong."
            )


def column_types_remedy(name: str) -> str:
    return f"Set column_types={{{name!r}: 'string'}} to keep it as text."


class _Widening(files.Format):
    """Wraps a format, to give the tables of all its files the same types."""

    def __init__(self, inner: files.Format, surveyed: pa.Schema) -> None:
        self.name = inner.name
        self._inner = inner.beside(surveyed)
        self._surveyed = surveyed

    def read(self, part: files.Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        wanted = files.pruned(self._surveyed.names, columns)
        schema = pa.schema([self._surveyed.field(name) for name in wanted])
        for table in self._inner.read(part, columns, chunk_bytes):
            # A conflict is left for the executor, which knows the other file.
            if set(table.column_names) & set(self._surveyed.names):
                with contextlib.suppress(SchemaError):
                    table = files.widened(table, schema)
                    schema = table.schema
            yield table


class InferredSource(files.FileSource):
    """Looks at the start of some files first, so that their blocks agree on whole numbers and floats."""

    headers = False
    remedy = staticmethod(column_types_remedy)

    @functools.cached_property
    def _surveyed(self) -> pa.Schema:
        agreement = Agreement(self.remedy, self.headers)
        format, parts = self.reader.format, self.parts()
        for part in parts[:: -(-len(parts) // _SURVEYED_FILES)] if len(parts) > 1 else ():
            chunks = files.naming(part.file, functools.partial(format.read, part, None, _SURVEYED_BYTES))
            for table in chunks:
                agreement(part.file.path, table.schema)
                break
        return agreement.schema

    def works(self, request: ReadRequest) -> list[Work]:
        return self.works_with(
            replace(self.reader, format=_Widening(self.reader.format, self._surveyed)), request
        )

    def file_check(self) -> Agreement:
        return Agreement(self.remedy, self.headers)


class HeaderedSource(InferredSource):
    headers = True


class TypedSource(InferredSource):
    """For a format whose files say their types."""

    @staticmethod
    def remedy(name: str) -> str:
        return "Read the files separately, and give the column one type."


class TfRecordsSource(files.FileSource):
    def file_check(self) -> Agreement:
        return Agreement(lambda name: f"If one is a list, set lists=[{name!r}].")
