"""YAML as people write it: `1e9` is a number, and `1.10` stays as it is where text is wanted."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from obsray.base import files

MAX_VALUES = 1_000_000

RUNTIME_ENV_TEXTS = (
    "env_vars/*", "working_dir", "py_modules/*", "excludes/*", "conda", "conda/name", "conda/channels/*",
)  # fmt: skip
"""The places of a runtime environment that hold text."""

_TAG = "tag:yaml.org,2002:"
_FALSE_SPACE = re.compile(r"(^-?|:)\xa0")


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, in which an exponent needs a dot and a sign. JSON and YAML 1.2 need neither."""


_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)[eE][-+]?[0-9]{1,2}$"),
    list("-+.0123456789"),
)


def read(where: str, path: str | Path, texts: Collection[str] = ()) -> Any:
    """`texts` are places such as `env_vars/*`, where a value is taken as written. Raises `ValueError`."""
    text, name = files.text(where, path), f"{where}: {path}"
    try:
        loader = _Loader(text)
        if (top := loader.get_single_node()) is None:
            return None
        for node in _nodes(top):
            if isinstance(node, yaml.MappingNode):
                _refuse_repeated_keys(node)
            elif isinstance(node, yaml.ScalarNode) and node.style is None and _FALSE_SPACE.search(node.value):
                problem = f"{node.value[:40]!r} would be read as one piece of text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        for place in texts:
            _keep_as_written(loader, top, place.split("/"))
        return loader.construct_document(top)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{name}, line {line}: {error.problem}.{hint(text, line)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{name}, line {line}: {error.reason}") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def hint(text: str, line: int) -> str:
    """Names what the eye cannot see, at that line or the one before."""
    lines = text.split("\n")
    for number in range(max(1, line - 1), min(line, len(lines)) + 1):
        for character, name in (("\t", "tab"), ("\xa0", "no-break space")):
            if character in lines[number - 1]:
                return f" Line {number} has a {name}; YAML needs plain spaces."
    return ""


def _nodes(top: yaml.Node) -> Iterator[yaml.Node]:
    """Counts as it goes, since a few lines of aliases can stand for billions of values."""
    pending, count = [top], 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode) and (count := count + len(node.value)) > MAX_VALUES:
            raise ValueError(f"it has over {MAX_VALUES} values")
        yield node
        if isinstance(node, yaml.MappingNode):
            pending.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"the key {key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


def _keep_as_written(loader: _Loader, node: yaml.Node, place: list[str]) -> yaml.Node:
    """Returns a new node for a scalar, since an alias may use the old one where a number is wanted."""
    if not place:
        if isinstance(node, yaml.ScalarNode) and node.tag != f"{_TAG}null":
            return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)
    elif isinstance(node, yaml.SequenceNode) and place[0] == "*":
        node.value = [_keep_as_written(loader, item, place[1:]) for item in node.value]
    elif isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        node.value = [
            (_keep_as_written(loader, key, []), _keep_as_written(loader, value, place[1:]))
            if place[0] in ("*", key.value)
            else (key, value)
            for key, value in node.value
        ]
    return node
