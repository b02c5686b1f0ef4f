"""Make one package answer to another's name, with all its submodules.

Each module exists once, under its real name, so classes compare equal and pickles name the real package.
This file is also copied to interpreters that have only Ray, so it imports the standard library alone.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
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

    def __init__(self, alias: str, real: str, hint: str) -> None:
        self.alias, self._real, self._hint = alias, real, hint

    def _real_name(self, name: str) -> str:
        return self._real + name[len(self.alias) :]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != self.alias:
            return None
        real = self._real_name(name)
        if real not in sys.modules and importlib.util.find_spec(real) is None:
            raise ModuleNotFoundError(f"No module named {name!r}: {self._hint}", name=name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        real = importlib.import_module(self._real_name(placeholder.__name__))
        parent_name, _, own_name = real.__name__.rpartition(".")
        parent = sys.modules.get(parent_name)
        if type(parent) is ModuleType and vars(parent).get(own_name, real) is not real:
            parent.__class__ = _KeepsItsNames
        sys.modules[placeholder.__name__] = real


def install(alias: str, real: str, hint: str) -> ModuleType:
    """`hint` is told to whoever imports a submodule that the real package lacks."""
    if not any(isinstance(finder, _Alias) and finder.alias == alias for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias(alias, real, hint))
    sys.modules[alias] = importlib.import_module(real)
    return sys.modules[alias]
