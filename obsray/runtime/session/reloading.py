"""Keeps workers from running a module in the form that it had before the user edited it.

A worker imports a module once, and a function is pickled once. So when a module of the user's changes, the driver
starts a new version of its code: functions are pickled again, the job's files are uploaded again, and a variable in
the runtime environment gives the work new workers.
"""

import os
import sys
import time
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from obsray.base import current, terminal
from obsray.runtime.environments import spec
from obsray.telemetry.profiling import frames

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

_VARIABLE = "OBSRAY_CODE_VERSION"
_FILE_CLOCK_LAG = 20_000_000
"""Nanoseconds by which the kernel may date a file early."""


class _Watch:
    """Notices edits. It is an entry of `sys.meta_path` that finds nothing, and runs on whichever thread imports.

    IPython's autoreload may patch a module without importing it, so there the files are also checked between cells.
    """

    def __init__(self) -> None:
        self.env: spec.Env = {}
        """The job's runtime environment, with its local paths."""
        self.edited: set[str] = set()
        self.version = self.applied = self.since = 0
        self.files: dict[str, tuple[str, int]] = {}
        """For each module that has been checked, its file and when that was last changed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> None:
        if target is not None and (file := _users_file(target)):
            self._check(name, file, reloading=True)
        elif name in self.files:
            self._check(name, self.files[name][0], reloading=True)

    def check_all(self, *_: object) -> None:
        for name, module in list(sys.modules.items()):
            if name != "__main__" and (file := _users_file(module)):
                self._check(name, file, reloading=False)

    def _check(self, name: str, file: str, reloading: bool) -> None:
        if (session := current.session) is None or session.executor is not None:
            return
        try:
            changed = os.stat(file).st_mtime_ns
        except OSError:
            return
        before, self.files[name] = self.files.get(name), (file, changed)
        if before[1] != changed if before else reloading and changed >= self.since:
            self.edited.add(name)
            self.version += 1
            session.code_version = object()
            _say(
                f"{name} has been edited. Tasks and actors that you start from now on run its new code. "
                "Actors that are already running keep the old code."
            )


_watch = _Watch()


def watch(session: "Session", env: spec.Env) -> None:
    """Begin with a driver's new session."""
    local = {"working_dir": _absolute(env["working_dir"])} if "working_dir" in env else {}
    modules = {"py_modules": list(map(_absolute, env["py_modules"]))} if "py_modules" in env else {}
    _watch.env, _watch.since = env | local | modules, time.time_ns() - _FILE_CLOCK_LAG
    _watch.version = _watch.applied = 0
    _watch.files.clear()
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        _watch.check_all()
        for event in ("pre_run_cell", "post_run_cell"):
            shell.events.register(event, _watch.check_all)


def environment(session: "Session") -> dict[str, Any]:
    """The runtime environment that this process's work inherits now."""
    if (version := _watch.version) != _watch.applied and session.executor is None:
        session.runtime_env = spec.merge(session.upload(_watch.env), {"env_vars": {_VARIABLE: str(version)}})
        _watch.applied = version
    return session.runtime_env


def warn_if_replaced(code: Any) -> None:
    """`from module import task` keeps the old function or class after a reload, and that is sent as it is."""
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", "")
    if module in _watch.edited and (now := getattr(sys.modules.get(module), name, None)) is not None:
        inner = getattr(now, "__ray_actor_class__", None) or getattr(now, "__wrapped__", None)
        if code is not now and code is not inner:
            _say(
                f"this is {name} as it was before {module} was reloaded. Import it again to run its new code."
            )


def _users_file(module: object) -> str | None:
    """It reads no attribute, since that would load a lazy module."""
    file = (
        object.__getattribute__(module, "__dict__").get("__file__")
        if issubclass(type(module), ModuleType)
        else None
    )
    return file if isinstance(file, str) and frames.origin_of(file)[1] == frames.USER else None


def _absolute(location: str) -> str:
    return location if spec.is_uri(location) else os.path.abspath(os.path.expanduser(location))


def _say(text: str) -> None:
    print(f"obsray: {terminal.safe(text)}", file=sys.stderr, flush=True)
