"""Finding the part of an object that cannot be sent to a worker."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import IO, Any

from obsray.base.terminal import safe
from obsray.runtime.session import serialization


class FailureTuple:
    """An object that cannot be pickled, its name, and the object that holds it."""

    def __init__(self, obj: Any, name: str, parent: Any) -> None:
        self.obj, self.name, self.parent = obj, name, parent

    def __repr__(self) -> str:
        return f"FailureTuple({self.name} [obj={self.obj!r}, parent={self.parent!r}])"


def _error_of(value: Any) -> Exception | None:
    try:
        serialization.dumps(value, [])
    except Exception as error:
        return error
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # A variable that it closes over has no value yet.
            found = inspect.getclosurevars(value)
            yield from {**found.globals, **found.nonlocals}.items()
        yield from ((f"default {index}", each) for index, each in enumerate(value.__defaults__ or ()))
    elif inspect.ismethod(value):
        yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, Mapping):
        yield from ((repr(key), each) for key, each in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    else:
        members = getattr(value, "__dict__", {})
        yield from ((name, each) for name, each in members.items() if name not in ("__dict__", "__weakref__"))
        if not inspect.isclass(value):
            yield "__class__", type(value)


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: IO[str] | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Whether it can be pickled; and if not, the parts to blame, looking `depth` levels inside. Prints them too."""
    name, blamed = name or getattr(base_obj, "__name__", type(base_obj).__name__), set[FailureTuple]()
    inside: dict[int, bool] = {}  # For each part that fails: whether its search has ended.

    def search(value: Any, path: list[str], parent: Any, error: Exception) -> None:
        inside[id(value)] = explained = False
        for part_name, part in _parts(value) if len(path) <= depth else ():
            if id(part) not in inside and (inner := _error_of(part)) is not None:
                search(part, [*path, part_name], value, inner)
            explained |= inside.get(id(part), False)
        inside[id(value)] = True
        if not explained:
            blamed.add(FailureTuple(value, path[-1], parent))
            print(safe(f"{' -> '.join(path)} cannot be pickled: {error}"), file=print_file)

    if (error := _error_of(base_obj)) is None:
        print(safe(f"{name} can be pickled."), file=print_file)
    else:
        search(base_obj, [str(name)], None, error)
    return error is None, blamed
