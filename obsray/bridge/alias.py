"""Make one package answer to another's name, with all its submodules.

Each module exists once, under its real name, so classes compare equal and pickles name the real package.
This file is also copied to interpreters that have only Ray, so it imports the standard library alone.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _KeepsItsNames(ModuleType):
    """A package whose function is named after a submodule, as `util.placement_group` is.

    The first import of a submodule under the alias would bind the module in the function's place.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        if not (is_submodule and name in vars(self)):
            super().__setattr__(name, value)


class _Alias:
    """A finder and a loader."""

    def __init__(
        self,
        alias: str,
        real: str,
        hint: str,
        elsewhere: Mapping[str, str],
        on_import: Mapping[str, Callable[[ModuleType], None]],
    ) -> None:
        self.alias, self._real, self._hint = alias, real, hint
        self._elsewhere, self._on_import = elsewhere, on_import

    def _real_name(self, name: str) -> str:
        _, first, *rest = name.split(".")
        return ".".join([self._elsewhere.get(first, f"{self._real}.{first}"), *rest])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self.alias}."):
            return None
        real = self._real_name(name)
        if real in sys.modules or importlib.util.find_spec(real) is not None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if sys._getframe(2).f_globals["__name__"] == "importlib.util":
            return None  # The program asks whether the module exists, and expects an answer.
        raise ModuleNotFoundError(f"No module named {name!r}: {self._hint}", name=name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        real = importlib.import_module(self._real_name(name))
        if name in self._on_import:
            self._on_import[name](real)
        parent_name, _, own_name = real.__name__.rpartition(".")
        parent = sys.modules.get(parent_name)
        if type(parent) is ModuleType and vars(parent).get(own_name, real) is not real:
            parent.__class__ = _KeepsItsNames
        if placeholder.__spec__ is not None and placeholder.__spec__.loader_state:
            # `importlib.util.LazyLoader` has handed the placeholder out, and forbids replacing it.
            vars(placeholder).update(__getattr__=lambda each: getattr(real, each), __dir__=lambda: dir(real))
        else:
            sys.modules[name] = real


def for_submodules(
    alias: str,
    real: str,
    hint: str,
    elsewhere: Mapping[str, str] | None = None,
    on_import: Mapping[str, Callable[[ModuleType], None]] | None = None,
) -> None:
    """Import `alias.x` from `real.x`, or from `elsewhere[x]`. `hint` is told to whoever asks for another."""
    if not any(isinstance(finder, _Alias) and finder.alias == alias for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias(alias, real, hint, elsewhere or {}, on_import or {}))


def install(alias: str, real: str, hint: str) -> ModuleType:
    """The package itself, as well as its submodules."""
    for_submodules(alias, real, hint)
    sys.modules[alias] = importlib.import_module(real)
    return sys.modules[alias]
