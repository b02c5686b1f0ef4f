"""A YAML file whose values know where they stand, so that every complaint has a key and a line."""

import difflib
import math
from collections.abc import Collection
from typing import Any

import yaml

from obsray.base import files, yaml_files

_MAX_VALUES = 100_000
_MAX_DEPTH = 40
_MERGE = "tag:yaml.org,2002:merge"


class ClusterFileError(ValueError):
    """A cluster file cannot be used. The message names the place."""


class Value:
    """A key that is absent, or set to nothing, is a false `Value`; its readers return their default."""

    def __init__(
        self, path: str, key: str, line: int, content: Any = None, written: str | None = None
    ) -> None:
        self._path = path
        self._key = key
        self._line = line
        self._content = content
        self._written = written

    def __bool__(self) -> bool:
        return self._content is not None

    def error(self, problem: str) -> ClusterFileError:
        return ClusterFileError(f"{self._path}, line {self._line}: {self._key or 'the file'} {problem}")

    def _wrong(self, wanted: str) -> ClusterFileError:
        kinds: dict[type, str] = {dict: "a mapping", list: "a list"}
        return self.error(f"must be {wanted}, not {kinds.get(type(self._content)) or repr(self._written)}")

    def child(self, name: str, line: int) -> "Value":
        return Value(self._path, f"{self._key}.{name}".removeprefix("."), line)

    def __getitem__(self, name: str) -> "Value":
        entries = self.mapping()
        return entries[name] if name in entries else self.child(name, self._line)

    def required(self) -> "Value":
        if not self:
            raise self.error("is missing")
        return self

    def mapping(self, allowed: Collection[str] | None = None) -> dict[str, "Value"]:
        if self and not isinstance(self._content, dict):
            raise self._wrong("a mapping")
        entries: dict[str, Value] = self._content or {}
        for name, value in entries.items():
            if allowed is not None and name not in allowed:
                close = difflib.get_close_matches(name.lower(), allowed, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(allowed)}."
                raise value.error(f"is not a known key. {hint}")
        return entries

    def items(self) -> list["Value"]:
        if self and not isinstance(self._content, list):
            raise self._wrong("a list")
        return list(self._content or ())

    def text(self, default: str = "") -> str:
        """As it is written, so that `1.10` and `no` stay text."""
        if self and (self._written is None or "\0" in self._written):
            raise self._wrong("text")
        return (self._written or "") if self else default

    def texts(self) -> list[str]:
        return [item.required().text() for item in self.items()]

    def number(self, default: float = 0.0) -> float:
        if not self:
            return default
        try:
            number = float((self._written or "").replace("_", ""))
        except ValueError:
            number = -1
        if not 0 <= number < math.inf:
            raise self._wrong("a number, 0 or more")
        return number

    def count(self, default: int = 0) -> int:
        if not (number := float(self.number(default))).is_integer():
            raise self._wrong("a whole number")
        return int(number)

    def plain(self) -> Any:
        if isinstance(self._content, dict):
            return {name: value.plain() for name, value in self._content.items()}
        if isinstance(self._content, list):
            return [value.plain() for value in self._content]
        return self._content if isinstance(self._content, int | float | None) else self._written


def read(path: str) -> tuple[Value, str]:
    """The document and its text."""
    try:
        text = files.text("cluster file", path)
    except ValueError as error:
        raise ClusterFileError(str(error)) from None
    return parse(text, path), text


def parse(text: str, path: str) -> Value:
    top = Value(path, "", 1)
    try:
        loader = yaml.SafeLoader(text)
        node = loader.get_single_node()
        if node is None:
            raise top.error("is empty")
        return _Converter(loader).convert(node, top, 0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ClusterFileError(
            f"{path}, line {line}: {error.problem}.{yaml_files.hint(text, line)}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ClusterFileError(f"{path}, line {line}: {error.reason}") from None
    except RecursionError:
        raise top.error("is nested too deeply") from None


class _Converter:
    """Turns YAML's nodes into values that remember their key and line."""

    def __init__(self, loader: yaml.SafeLoader) -> None:
        self._loader = loader
        self._budget = _MAX_VALUES

    def convert(self, node: yaml.Node, value: Value, depth: int) -> Value:
        self._budget -= 1
        if self._budget < 0 or depth > _MAX_DEPTH:
            raise value.error("is too large or too deep once its aliases are followed")
        if node.tag not in self._loader.yaml_constructors:
            raise value.error(f"has the tag {node.tag}, which is not supported")
        if isinstance(node, yaml.MappingNode):
            value._content = self._entries(node, value, depth)
        elif isinstance(node, yaml.SequenceNode):
            places = (
                Value(value._path, f"{value._key}[{n}]", i.start_mark.line + 1)
                for n, i in enumerate(node.value)
            )
            value._content = [
                self.convert(i, place, depth + 1) for i, place in zip(node.value, places, strict=True)
            ]
        else:
            value._written = node.value
            try:
                value._content = self._loader.construct_object(node)
            except ValueError:
                value._content = node.value
        return value

    def _entries(self, node: yaml.MappingNode, parent: Value, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, item in node.value:
            if key.tag == _MERGE:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    place = Value(parent._path, parent._key, key.start_mark.line + 1)
                    merged = self.convert(source, place, depth + 1).mapping() | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise parent.error("has a key that is not text")
            child = parent.child(key.value, key.start_mark.line + 1)
            if key.value in own:
                raise child.error(f"is given twice, first on line {own[key.value]._line}")
            own[key.value] = self.convert(item, child, depth + 1)
        return merged | own
