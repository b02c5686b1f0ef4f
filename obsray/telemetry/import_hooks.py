"""Run a function once a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


class _Watcher:
    """An entry of `sys.meta_path` that holds the hooks. It runs on whichever thread imports."""

    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    loader: Any = _Loader(spec)
                    spec.loader = loader
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if (hook := _watcher.hooks.pop(self._spec.name, None)) is not None:
            hook(module)


_watcher = _Watcher()


def when_imported(name: str, hook: Hook) -> None:
    if name in sys.modules:
        __import__(name)  # Waits, if another thread is still running it.
        hook(sys.modules[name])
        return
    _watcher.hooks[name] = hook
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
