"""A digest of any value, functions included, that is the same in another process.

A pickle's would not be: it differs with the order of sets, with line numbers, and with which objects are shared.
"""

import copyreg
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs

import obsray
from obsray.data.blocks import digests
from obsray.data.io.paths import File

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_NOT_BEHAVIOUR = frozenset({
    "__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl",
    "__dataclass_fields__", "__annotations__",
})  # fmt: skip


def _is_library(module: str | None) -> bool:
    if (module or "").partition(".")[0] in ("obsray", *sys.builtin_module_names):
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and (path.startswith(_LIBRARIES) or "-packages/" in path)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Hasher:
    """Follows the user's functions into the values and helpers that they use. Libraries count by name."""

    def __init__(self, path: list[int] | None = None) -> None:
        self.files: list[File] = []
        self._hash = hashlib.sha256()
        self._path = path or []
        self._code_seen: dict[int, Any] = {}

    def digest(self) -> str:
        return self._hash.hexdigest()

    def _text(self, *parts: Any) -> None:
        self._hash.update(ascii(parts).encode())

    def add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str):
            self._text(value)
        elif isinstance(value, bytes | bytearray):
            self._text(len(value))
            self._hash.update(value)
        elif isinstance(value, File):
            self.files.append(value)
        elif id(value) in self._path or id(value) in self._code_seen:
            self._text("again", getattr(type(value), "__name__", ""))
        else:
            self._path.append(id(value))
            self._add_parts(value)
            self._path.pop()

    def _add_all(self, kind: str, values: Any) -> None:
        self._text(kind)
        for value in values:
            self.add(value)
        self._text("end")

    def _apart(self, value: Any) -> str:
        hasher = Hasher(self._path)
        hasher.add(value)
        return hasher.digest()

    def _add_parts(self, value: Any) -> None:
        if type(value) in (list, tuple):
            self._add_all("list", value)
        elif isinstance(value, set | frozenset):
            self._add_all("set", sorted(map(self._apart, value)))
        elif type(value) in (dict, types.MappingProxyType):
            self._add_all("dict", value.items())
        elif isinstance(value, types.ModuleType):
            self._text("module", value.__name__)
        elif isinstance(value, types.CodeType):
            self._add_all("code", (value.co_code, value.co_consts, value.co_names, value.co_argcount))
        elif isinstance(value, types.FunctionType | type):
            self._add_code(value)
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            self._add_all("method", (value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_all("array", (str(value.dtype), value.shape, value.tobytes()))
        elif isinstance(value, pa.Table):
            self._text(digests.of_table(value))
        elif isinstance(value, obsray.ObjectRef):
            self.add(obsray.get(value))
        elif isinstance(value, pafs.FileSystem | obsray.actor.ActorHandle):
            # Their state is credentials and ids, which differ from run to run.
            self._text(type(value).__name__)
        else:
            self._add_object(value)

    def _add_code(self, value: Any) -> None:
        self._text("named", value.__qualname__)
        if isinstance(value, type):
            if not _is_library(value.__module__):
                self._code_seen[id(value)] = value
                members = {k: v for k, v in vars(value).items() if k not in _NOT_BEHAVIOUR}
                self._add_all("class", (value.__bases__, members))
            return
        # A library's decorator holds the user's function in its closure.
        cells = []
        for cell in value.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:
                cells.append(None)
        self._code_seen[id(value)] = value
        if _is_library(value.__globals__.get("__name__")):
            self._add_all(value.__module__, cells)
            return
        names = list(dict.fromkeys(_names_in(value.__code__)))
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        own = [
            m
            for m in (*used.values(), *cells)
            if isinstance(m, types.ModuleType) and not _is_library(m.__name__)
        ]
        through = [vars(module)[name] for module in own for name in names if name in vars(module)]
        self._add_all(
            "function", (value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, through)
        )

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        self.add(kind)
        if hasattr(value, "__wrapped__") and "__wrapped__" in getattr(value, "__dict__", ()):
            self.add(value.__wrapped__)
            return
        if (
            kind.__module__.startswith("obsray.data.")
            and hasattr(value, "__dict__")
            and not isinstance(value, pa.DataType)
        ):
            cached = functools.cached_property
            self.add(
                {
                    k: v
                    for k, v in vars(value).items()
                    if k[:2] != "__" and not isinstance(getattr(kind, k, None), cached)
                }
            )
            return
        if kind.__module__ == "torch" and hasattr(value, "numpy"):
            # Its pickle holds an address.
            self._add_all(str(value.dtype), [value.detach().cpu().double().numpy()])
            return
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # Such as a lock or an open file, which says nothing about rows.
            return
        if isinstance(reduced, str):
            self._text(reduced)
        else:
            self._add_all("object", [list(part) if isinstance(part, Iterator) else part for part in reduced])
