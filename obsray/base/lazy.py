"""Packages whose names are imported on first use.

Daemons, commands and each new worker import such a package for one small module, and must not pay for the
rest. The package lists its names once, as imports in `__init__.pyi`, where type checkers read them too.
"""

import ast
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`."""
    module = sys.modules[package]

    @functools.cache
    def homes() -> dict[str, str]:
        with open(os.path.join(module.__path__[0], "__init__.pyi"), "rb") as stub:
            imports = [line for line in ast.parse(stub.read()).body if isinstance(line, ast.ImportFrom)]
        return {alias.name: line.module or package for line in imports for alias in line.names}

    def load(name: str) -> Any:
        if name == "__all__":
            return sorted(name for name, home in homes().items() if home != package)
        if homes().get(name, package) == package:
            if not name.isidentifier() or name[0] == "_" or not importlib.util.find_spec(f"{package}.{name}"):
                raise AttributeError(
                    f"module {package!r} has no attribute {name!r}. See docs/ray-compatibility.md"
                )
            return importlib.import_module(f"{package}.{name}")
        value = vars(module)[name] = getattr(importlib.import_module(homes()[name]), name)
        return value

    return load, lambda: sorted({*homes(), *vars(module)})
