"""Columns that are encoded in folder names, and the order in which files are read."""

import enum
import posixpath
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from obsray.data.exceptions import ReadError

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class PartitionStyle(enum.StrEnum):
    HIVE = "hive"
    DIRECTORY = "dir"


class SaveMode(enum.StrEnum):
    """What a write does if its folder has files already."""

    APPEND = "append"
    OVERWRITE = "overwrite"
    OVERWRITE_PARTITIONS = "overwrite_partitions"
    IGNORE = "ignore"
    ERROR = "error"
    CREATE = "create"
    UPSERT = "upsert"


@dataclass(frozen=True)
class FileShuffleConfig:
    """Reads files in a random order, which a seed makes repeatable."""

    seed: int | None = None


@dataclass(frozen=True)
class Partitioning:
    """`hive` reads folders such as `year=2024`; `dir` gives the last folders' names to `field_names`."""

    style: PartitionStyle | str
    base_dir: str | None = None
    field_names: Sequence[str] | None = None
    field_types: Mapping[str, type] | None = None
    """`int`, `float`, `bool` or `str`, which is the default."""

    def __post_init__(self) -> None:
        if PartitionStyle(self.style) == PartitionStyle.DIRECTORY and not self.field_names:
            raise ValueError("directory partitioning needs field_names")

    def parse(self, path: str) -> dict[str, str | None]:
        folder = posixpath.dirname(path)
        if self.base_dir:
            folder = folder.removeprefix(str(self.base_dir).rstrip("/"))
        folders = [name for name in folder.split("/") if name]
        if self.style == PartitionStyle.DIRECTORY:
            names = self.field_names or ()
            if len(folders) < len(names):
                raise ReadError(f"{path}: it is not {len(names)} folders deep, as field_names={names} needs")
            return dict(zip(names, folders[-len(names) :], strict=True))
        pairs = [map(urllib.parse.unquote, name.split("=")) for name in folders if name.count("=") == 1]
        return {name: None if value == HIVE_NULL else value for name, value in pairs}

    def typed(self, name: str, value: str | None, path: str) -> Any:
        kind = (self.field_types or {}).get(name, str)
        try:
            if value is not None and kind is bool:
                return {"true": True, "false": False}[value.lower()]
            return None if value is None else kind(value)
        except (KeyError, ValueError):
            raise ReadError(f"{path}: {name}={value} is no {kind.__name__}; see field_types") from None


@dataclass(frozen=True)
class PathPartitionFilter:
    """Keeps the files for whose partition values `filter_fn` is true. The others are never opened."""

    partitioning: Partitioning
    filter_fn: Callable[[dict[str, Any]], bool]

    @staticmethod
    def of(
        filter_fn: Callable[[dict[str, Any]], bool],
        style: PartitionStyle | str = PartitionStyle.HIVE,
        base_dir: str | None = None,
        field_names: Sequence[str] | None = None,
        field_types: Mapping[str, type] | None = None,
    ) -> "PathPartitionFilter":
        return PathPartitionFilter(Partitioning(style, base_dir, field_names, field_types), filter_fn)

    def __call__(self, paths: Sequence[str]) -> list[str]:
        scheme = self.partitioning
        return [
            path
            for path in paths
            if self.filter_fn(
                {name: scheme.typed(name, value, path) for name, value in scheme.parse(path).items()}
            )
        ]
