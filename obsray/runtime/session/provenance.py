"""What a job was run with, for `obsray diff`: its arguments, its packages, and hashes of its code."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from obsray.telemetry import recorder
from obsray.telemetry.profiling import frames
from obsray.telemetry.secrets import SECRET_NAME

_MOST_ARGUMENTS, _MOST_FUNCTIONS, _MOST_SETTINGS = 100, 200, 100


def of_this_program() -> dict[str, Any]:
    """Attributes of `job.running`."""
    script = sys.argv[0] if sys.argv else ""
    return {
        "script": frames.storable(os.path.abspath(script)) if os.path.isfile(script) else None,
        "arguments": list(masked(list(map(str, sys.argv[1 : _MOST_ARGUMENTS + 1])))),
        "python": sys.version.split()[0],
        "packages": _packages(),
    }


def masked(arguments: list[str]) -> Iterator[str]:
    """Without the values of options that are named like secrets, and without what a URL holds besides its place."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if (
            before.startswith("-")
            and "=" not in before
            and SECRET_NAME.search(before)
            and not argument.startswith("--")
        ):
            yield "***"
        elif equals and "://" not in name and SECRET_NAME.search(name):
            yield f"{frames.storable(name)}=***"
        else:
            yield frames.storable(
                re.sub(r"(?<=://)[^/]*@", "***@", re.sub(r"(://[^?]*)\?.*", r"\1?***", argument[:2000]))
            )


def record_code(code: object, name: str) -> None:
    """`code` is a function or class that is about to be sent to workers."""
    if digests := digests_of(code):
        recorder.record("code.sent", None, label=name, attributes={"digests": digests})


def digests_of(code: object) -> dict[str, str]:
    """A hash of each of the user's functions that `code` reaches by name. It runs none of the user's code."""
    digests: dict[str, str] = {}
    todo, seen = [code], set[int]()
    while todo and len(digests) < _MOST_FUNCTIONS and len(seen) < 50 * _MOST_FUNCTIONS:
        if id(value := todo.pop()) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), type):
            assert isinstance(value, type)
            todo += [*vars(value).values(), *value.__bases__] if _is_users_class(value) else []
        elif type(value) in (staticmethod, classmethod):
            todo.append(value.__func__)  # type: ignore[attr-defined]
        elif type(value) is FunctionType:
            used = _used_by(value)
            todo += used.values()
            if frames.origin_of(value.__code__.co_filename)[1] == frames.USER:
                plain = [(name, numbers) for name in sorted(used) if (numbers := _numbers(used[name]))]
                given = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
                defaults = [each if type(each) is str else _numbers(each) for each in given]
                text = repr((_shape(value.__code__), plain, defaults))
                name = frames.storable(value.__qualname__.rpartition("<locals>.")[2])
                digests[name] = hashlib.blake2b(
                    (digests.get(name, "") + text).encode(), digest_size=6
                ).hexdigest()
    return digests


def _numbers(value: object) -> list[object]:
    """A number, or those in a small dict, list or tuple of settings. Anything larger is data, and has none."""
    found = [value]
    for each in found:
        if type(each) in (dict, list, tuple):
            assert isinstance(each, dict | list | tuple)
            if len(found) + len(each) > _MOST_SETTINGS:
                return []
            found += each.values() if isinstance(each, dict) else each
    return [_shape(each) for each in found if type(each) in (int, float, bool)]


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return (
        frames.origin_of(file)[1] == frames.USER if isinstance(file, str) else kind.__module__ == "__main__"
    )


def _used_by(function: FunctionType) -> dict[str, object]:
    """Its closure, which is how a decorator holds a function; and if it is the user's, the globals that it names."""
    used: dict[str, object] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            used[name] = cell.cell_contents
    if frames.origin_of(function.__code__.co_filename)[1] == frames.USER:
        names = dict.fromkeys(_names(function.__code__))
        used |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        for prefix, module in list(used.items()):
            if (
                type(module) is ModuleType
                and frames.origin_of(vars(module).get("__file__") or "<frozen >")[1] == frames.USER
            ):
                used |= {f"{prefix}.{name}": vars(module)[name] for name in names if name in vars(module)}
    return used


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _shape(value: object) -> object:
    """What code does, without where it stands in its file."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, list(map(_shape, value.co_consts))
    if type(value) is int:
        return hex(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _packages() -> dict[str, str]:
    """From the names of the installed metadata folders, since `importlib.metadata` would slow every `init`."""
    found: dict[str, str] = {}
    for folder in sys.path:
        if isinstance(folder, str) and folder.endswith("-packages"):
            with contextlib.suppress(OSError):
                for entry in sorted(os.listdir(folder)):
                    if entry.endswith(".dist-info"):
                        name, _, version = frames.storable(entry.removesuffix(".dist-info")).partition("-")
                        found.setdefault(name.lower().replace("_", "-"), version)
    return found
