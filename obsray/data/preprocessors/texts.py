"""Preprocessors of text. By default, tokens are what lies between spaces."""

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from obsray.data import arguments
from obsray.data.aggregate import TopKUnique
from obsray.data.blocks import building, columns as converting, tables
from obsray.data.preprocessor import Preprocessor
from obsray.data.preprocessors.base import EachColumn, floats

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset

Tokenize = Callable[[str], list[str]] | None


def _bucket(token: object, count: int) -> int:
    return int.from_bytes(hashlib.sha256(str(token).encode()).digest()) % count


class Tokenizer(EachColumn):
    """Replaces each text with the list of its tokens."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        tokenization_fn: Tokenize = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.tokenization_fn = tokenization_fn

    def _tokens(self, values: pa.Array) -> list[Any]:
        split = self.tokenization_fn or (lambda text: text.split(" "))
        return [None if text is None else list(split(text)) for text in values.to_pylist()]

    def _column(self, name: str, values: pa.Array) -> Any:
        return building.from_values(name, self._tokens(values))

    def _counted(self, values: pa.Array, size: int, place: Callable[[str], int | None]) -> pa.Array:
        counts = np.zeros((len(values), size), np.int64)
        for row, tokens in enumerate(self._tokens(values)):
            for index in map(place, tokens or ()):
                if index is not None:
                    counts[row, index] += 1
        return converting.from_numpy(counts)


class HashingVectorizer(Tokenizer):
    """Replaces each text with how many of its tokens hash to each of `num_features` places."""

    def __init__(
        self,
        columns: Sequence[str],
        num_features: int,
        tokenization_fn: Tokenize = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, tokenization_fn, output_columns)
        self.num_features = arguments.whole("num_features", num_features)

    def _column(self, name: str, values: pa.Array) -> Any:
        return self._counted(values, self.num_features, lambda token: _bucket(token, self.num_features))


class CountVectorizer(Tokenizer):
    """Replaces each text with the count of each token that `fit` saw, the commonest first."""

    _is_fittable = True

    def __init__(
        self,
        columns: Sequence[str],
        tokenization_fn: Tokenize = None,
        max_features: int | None = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, tokenization_fn, output_columns)
        self.max_features = arguments.optional_whole("max_features", max_features)

    def _fit(self, ds: "Dataset") -> None:
        tokens = Tokenizer(self.columns, self.tokenization_fn).transform(ds.select_columns(self.columns))
        most = self.max_features or 2**62
        found = tokens.aggregate(
            *(TopKUnique(name, most, True, f"vocabulary({name})", True) for name in self.columns)
        )
        self.stats_ = {
            label: {token: i for i, token in enumerate(known or ())} for label, known in found.items()
        }

    def _column(self, name: str, values: pa.Array) -> Any:
        known = self.stats_[f"vocabulary({name})"]
        return self._counted(values, len(known), known.get)


class FeatureHasher(Preprocessor):
    """Adds each column's count to the place, among `num_features`, to which the column's name hashes."""

    _is_fittable = False

    def __init__(self, columns: Sequence[str], num_features: int, output_column: str) -> None:
        self.columns = arguments.names("columns", columns)
        self.num_features, self.output_column = arguments.whole("num_features", num_features), output_column

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        tables.require(table.schema, self.columns)
        whole = all(pa.types.is_integer(table[name].type) for name in self.columns)
        counts = np.zeros((len(table), self.num_features), np.int64 if whole else np.float64)
        for name in self.columns:
            column = table[name].fill_null(0) if table[name].null_count else table[name]
            counts[:, _bucket(name, self.num_features)] += (
                column.cast(pa.int64()).to_numpy() if whole else floats(name, column)
            )
        return tables.with_column(table, self.output_column, converting.from_numpy(counts))
