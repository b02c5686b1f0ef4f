"""Connects OpenTelemetry's API, `logging` and structlog to the journal, each when it is first imported.

`import obsray` loads this module, so it imports nothing that is slow.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]

_EARLY = {
    "opentelemetry.context": "otel_context",
    "opentelemetry.trace": "otel_tracers",
    "opentelemetry.metrics": "otel_meters",
    "structlog": "structlog_lines",
}

_watched: set[str] = set()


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


def watch_opentelemetry() -> None:
    """May come before any cluster, so that a span or a logger that is made before `init` is recorded too."""
    watch(_EARLY)


def watch(bridges: dict[str, str]) -> None:
    for name, bridge in bridges.items():
        if name not in _watched:
            _watched.add(name)
            when_imported(name, functools.partial(_connect, bridge))


def _connect(bridge: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"obsray.telemetry.bridges.{bridge}").connect(module)
    except (AttributeError, ImportError) as error:
        warnings.warn(f"obsray cannot record from this version of {module.__name__}: {error}", stacklevel=2)
