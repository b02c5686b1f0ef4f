"""From a nested search space to configurations, and back.

A *point* gives a coordinate to each dimension, by name: `optimizer/lr`, `layers/0`, or `model#1/depth` for
one that exists only when the second value of the choice `model` is taken.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from obsray.tune.search.sample import GRID, Categorical, Domain, Function

Point = dict[str, Any]
Draw = Callable[[str, Domain], Any]


def _is_grid(node: Any) -> bool:
    return isinstance(node, dict) and len(node) == 1 and GRID in node


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if type(node) in (list, tuple) else []


def _rebuilt(node: Any, change: Callable[[Any, Any], Any]) -> Any:
    if type(node) is dict or (isinstance(node, dict) and is_open(node)):
        return {key: change(key, child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(change(key, child) for key, child in enumerate(node))
    return node


def _join(prefix: str, key: Any) -> str:
    return f"{prefix}/{key}" if prefix else str(key)


def is_open(node: Any) -> bool:
    """Whether anything in it is still to be chosen."""
    return isinstance(node, Domain) or _is_grid(node) or any(is_open(child) for _, child in _children(node))


def grid_size(node: Any, name: str = "") -> int:
    if _is_grid(node):
        if not len(node[GRID]):
            raise ValueError(f"The grid_search of {name!r} has no values")
        return sum(grid_size(value, name) for value in node[GRID])
    if isinstance(node, Categorical) and any(has_grid(value) for value in node.categories):
        raise ValueError(f"{name!r} has a grid_search inside a choice: make the choice a grid_search too")
    return math.prod(grid_size(child, _join(name, key)) for key, child in _children(node))


def has_grid(node: Any) -> bool:
    return _is_grid(node) or any(has_grid(child) for _, child in _children(node))


def grid_cell(node: Any, index: int) -> Any:
    """The space with each grid replaced by one of its values. The first grid varies fastest."""
    if _is_grid(node):
        for value in node[GRID]:
            if index < (size := grid_size(value)):
                return grid_cell(value, index)
            index -= size
        raise IndexError(index)

    def take(_: Any, child: Any) -> Any:
        nonlocal index
        index, own = divmod(index, grid_size(child))
        return grid_cell(child, own)

    return _rebuilt(node, take)


def dimensions(node: Any, name: str = "") -> dict[str, Domain]:
    """Everything that a searcher chooses, in every branch."""
    if isinstance(node, Function):
        return {}
    if isinstance(node, Categorical):
        branches = (dimensions(value, f"{name}#{index}") for index, value in enumerate(node.categories))
        return {name: node} | {inner: domain for branch in branches for inner, domain in branch.items()}
    if isinstance(node, Domain):
        return {name: node}
    parts = (dimensions(child, _join(name, key)) for key, child in _children(node))
    return {inner: domain for part in parts for inner, domain in part.items()}


def choose(node: Any, draw: Draw, name: str = "") -> Any:
    """Replace each dimension by its value at the coordinate that `draw` gives. `sample_from`s stay."""
    if isinstance(node, Function):
        return node
    if isinstance(node, Domain):
        coordinate = draw(name, node)
        return choose(node.value(coordinate), draw, f"{name}#{coordinate}")
    return _rebuilt(node, lambda key, child: choose(child, draw, _join(name, key)))


def same(left: Any, right: Any) -> bool:
    try:
        return left is right or bool(left == right)
    except (ValueError, RuntimeError):  # Arrays and tensors.
        return False


def _could_give(node: Any, value: Any) -> bool:
    if isinstance(node, Categorical):
        return any(_could_give(category, value) for category in node.categories)
    if isinstance(node, Domain):
        return isinstance(node, Function) or hasattr(value, "__float__")
    if not is_open(node):
        return same(node, value)
    given = dict(_children(value))
    return len(given) == len(node) and all(
        k in given and _could_give(v, given[k]) for k, v in _children(node)
    )


def point_of(node: Any, value: Any, name: str = "") -> Point:
    """The coordinates of a configuration, which may leave dimensions out."""
    if isinstance(node, Categorical):
        for index, category in enumerate(node.categories):
            if _could_give(category, value):
                return {name: index} | point_of(category, value, f"{name}#{index}")
        raise ValueError(f"{value!r} is not one of the choices of {name!r}")
    if isinstance(node, Domain):
        return {} if isinstance(node, Function) else {name: value}
    given = dict(_children(value))
    parts = (point_of(child, given[key], _join(name, key)) for key, child in _children(node) if key in given)
    return {inner: coordinate for part in parts for inner, coordinate in part.items()}


def chosen(node: Any, value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The path and value of each part of a configuration that the space left open."""
    if isinstance(node, Domain) or _is_grid(node):
        yield path, value
        return
    for key, child in _children(node):
        yield from chosen(child, value[key], (*path, key))


def merge(space: Any, values: Any) -> Any:
    """`values` laid over a space, dictionary by dictionary."""
    if type(space) is not dict or not isinstance(values, dict) or _is_grid(space):
        return values
    return space | {key: merge(space.get(key), value) for key, value in values.items()}


def constants(space: Mapping[Any, Any]) -> dict[Any, Any]:
    """The part of a space that is the same in every trial."""
    return {
        key: constants(child) if is_open(child) else child
        for key, child in space.items()
        if not is_open(child) or (isinstance(child, dict) and not _is_grid(child))
    }


def refreshed(config: dict[Any, Any], fixed: Mapping[Any, Any]) -> dict[Any, Any]:
    """The configuration with the objects among `fixed`.

    Plain values stay: a scheduler may have changed them.
    """
    result = dict(config)
    for key, value in fixed.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            result[key] = refreshed(config[key], value)
        elif not isinstance(value, str | int | float | None):
            result[key] = value
    return result


class _Unfinished(Mapping[Any, Any]):
    """What a `sample_from` function reads: `config["a"]["b"]`, or in the older way `spec.config.a.b`."""

    def __init__(self, node: dict[Any, Any], evaluator: "_Evaluator") -> None:
        self._node = node
        self._evaluator = evaluator

    def __getitem__(self, key: Any) -> Any:
        child = self._node[key]
        if not isinstance(child, dict):
            child = self._evaluator.finish(child, key)
        return _Unfinished(child, self._evaluator) if type(child) is dict else child

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_") and key in self._node:
            return self[key]
        if key == "config":
            return self
        raise AttributeError(f"The configuration has no {key!r}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._node)

    def __len__(self) -> int:
        return len(self._node)


class _Evaluator:
    """Calls each `sample_from` once, in whatever order they need each other."""

    def __init__(self, root: dict[Any, Any], draw: Draw) -> None:
        self._draw = draw
        # One `sample_from` object may stand in several places, and each place gets its own value.
        self.root = self._separate(root)
        self._values: dict[Function, Any] = {}
        self._open: dict[Function, Any] = {}

    def _separate(self, node: Any) -> Any:
        if isinstance(node, Function):
            return Function(node.func)
        return _rebuilt(node, lambda _, child: self._separate(child))

    def finish(self, node: Any, key: Any = None) -> Any:
        if isinstance(node, _Unfinished):
            return self.finish(node._node)
        if not isinstance(node, Function):
            return _rebuilt(node, lambda inner, child: self.finish(child, inner))
        if node in self._open:
            raise ValueError(f"These sample_from values depend on each other: {list(self._open.values())}")
        if node not in self._values:
            self._open[node] = key
            made = node.sample(_Unfinished(self.root, self))
            self._values[node] = self.finish(choose(made, self._draw), key)
            del self._open[node]
        return self._values[node]


def resolve(space: dict[Any, Any], draw: Draw) -> dict[Any, Any]:
    """A whole configuration from a space without grids."""
    evaluator = _Evaluator(choose(space, draw), draw)
    return dict(evaluator.finish(evaluator.root))
