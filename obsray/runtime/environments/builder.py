"""The node's side: turning an environment into what a process is started with."""

import contextlib
import copy
import functools
import http.client
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from obsray.runtime.environments import archives, downloads, installers, setup_hook, spec
from obsray.runtime.environments.build import Build, SetupFailed, without_secrets
from obsray.runtime.environments.cache import Cache
from obsray.runtime.environments.store import PackageStore
from obsray.telemetry import metrics, recorder
from obsray.telemetry.catalogue.runtime_env import CACHE_LIMIT
from obsray.wire.gcs_kv import GcsKeyValue

_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)", re.ASCII)


class Launch(msgspec.Struct, frozen=True):
    """What a process is started with, so that it runs in a built environment."""

    python: str
    env_vars: dict[str, str]
    """To be set on top of the node's own."""
    cwd: str | None
    sys_path: list[str]


class _Held:
    """An environment that processes run in or wait for. Its folders are pinned as long as there are any."""

    def __init__(self) -> None:
        self.users = 0
        self.building = threading.Lock()
        self.pins = contextlib.ExitStack()
        self.launch: Launch | None = None
        self.failure: tuple[float, SetupFailed] | None = None


class Builder:
    """Thread-safe. Several on one node folder share what they build."""

    def __init__(self, node_folder: Path, kv: GcsKeyValue) -> None:
        self._cache = Cache(node_folder / "runtime_env")
        self._store = PackageStore(kv)
        self._lock = threading.Lock()
        self._held: dict[str, _Held] = {}
        self._cancelled = threading.Event()

    def acquire(self, env: spec.Env, job_id: str | None) -> Launch:
        """Block until the environment is built. Each call that returns is paired with a `release`."""
        asked = time.monotonic()
        with self._lock:
            held = self._held.setdefault(spec.digest(env), _Held())
            held.users += 1
        try:
            with held.building:
                # Those who waited for a build share its failure; whoever asks afterwards tries again.
                if held.failure is not None and held.failure[0] >= asked:
                    raise copy.copy(held.failure[1])
                if held.launch is None:
                    held.launch = self._build(env, job_id, held)
                return held.launch
        except BaseException:
            self.release(env)
            raise

    def release(self, env: spec.Env) -> None:
        with self._lock:
            held = self._held.get(digest := spec.digest(env))
            if held is not None:
                held.users -= 1
                if not held.users:
                    self._held.pop(digest).pins.close()

    def cancel(self) -> None:
        """Make every build, now and later, fail soon."""
        self._cancelled.set()

    def close(self) -> None:
        """The node is ending: stop its installers and remove what it built."""
        self.cancel()
        with self._lock:
            held, self._held = list(self._held.values()), {}
        for each in held:
            if each.building.acquire(timeout=5):
                each.pins.close()
                each.building.release()
        shutil.rmtree(self._cache.root, ignore_errors=True)

    def _build(self, env: spec.Env, job_id: str | None, held: _Held) -> Launch:
        build = Build(env, job_id, self._cancelled)
        try:
            try:
                build.check()
                launch = self._assemble(env, build, held.pins)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise SetupFailed(without_secrets(f"Failed while {build.doing}: {error}")) from error
        except SetupFailed as error:
            held.failure = (time.monotonic(), error)
            build.end(error)
            raise
        build.end(None)
        if build.has_worked:
            self._evict()
        return launch

    def _assemble(self, env: spec.Env, build: Build, pins: contextlib.ExitStack) -> Launch:
        variables = {name: _expanded(value) for name, value in env.get("env_vars", {}).items()}
        inherited = {**os.environ, **variables}
        cwd = self._package(env["working_dir"], build, pins, strip=True) if "working_dir" in env else None
        modules = [self._package(uri, build, pins, strip=False) for uri in env.get("py_modules", ())]
        sys_path = [str(folder) for folder in (cwd, *modules) if folder is not None]
        python = sys.executable
        if prefix := self._interpreter(env, installers.Installer(build, inherited, cwd), cwd, build, pins):
            python = installers.python_of(prefix)
            variables["PATH"] = _before([str(prefix / "bin")], inherited, "PATH")
            variables["CONDA_PREFIX" if "conda" in env else "VIRTUAL_ENV"] = str(prefix)
        elif chosen := env.get("py_executable"):
            python = shutil.which(chosen, path=inherited.get("PATH")) or ""
            if not python:
                raise SetupFailed(f"runtime_env['py_executable']: {chosen!r} is not a program on this node.")
        if sys_path:
            variables["PYTHONPATH"] = _before(sys_path, inherited, "PYTHONPATH")
        if hook := env.get("worker_process_setup_hook"):
            variables[setup_hook.VARIABLE] = hook
        return Launch(python, variables, str(cwd) if cwd else None, sys_path)

    def _package(self, uri: str, build: Build, pins: contextlib.ExitStack, *, strip: bool) -> Path:
        build.doing = f"fetching {uri}"
        if not spec.is_uri(uri):
            raise ValueError("it is a local path that was not uploaded")
        manifest = self._store.manifest(uri.removeprefix("gcs://")) if uri.startswith("gcs://") else None
        version = os.stat(downloads.local_path(uri)).st_mtime_ns if uri.startswith("file://") else 0

        def fill(folder: Path) -> None:
            build.step(f"fetching {uri}")
            folder.mkdir()
            with tempfile.TemporaryFile(dir=self._cache.root) as file:
                if manifest is None:
                    downloads.download(uri, file, build.check)
                else:
                    self._store.download(manifest, file)
                archives.unpack(file, folder)

        key = spec.fingerprint(manifest.sha256 if manifest else [uri, version])
        folder = pins.enter_context(self._cache.use(f"files-{key}", fill, build.check))
        if manifest is None and not uri.endswith(".whl"):
            # Archives of a repository wrap it in one folder.
            inside = [path for path in folder.iterdir() if path.name not in ("__MACOSX", "__pycache__")]
            if (
                len(inside) == 1
                and inside[0].is_dir()
                and (strip or not (inside[0] / "__init__.py").exists())
            ):
                return inside[0]
        return folder

    def _interpreter(
        self, env: spec.Env, installer: installers.Installer, cwd: Path | None, build: Build,
        pins: contextlib.ExitStack,
    ) -> Path | None:  # fmt: skip
        tool = next((tool for tool in spec.INSTALLERS if tool in env), None)
        if tool is None:
            return None
        if isinstance(env[tool], str):
            return installer.existing_conda(env[tool])
        build.doing = f"waiting for another process to install the same {tool} packages"
        key = spec.fingerprint(installers.inputs(env[tool], env.get("env_vars", {}), cwd))
        fill = functools.partial(getattr(installer, tool), env[tool])
        return pins.enter_context(self._cache.use(f"{tool}-{key}", fill, build.check))

    def _evict(self) -> None:
        limit = CACHE_LIMIT.get()
        for key, size in self._cache.evict(limit).items():
            message = (
                f"{key} ({size:,} bytes) was removed to keep the node's environments under {limit:,} bytes"
            )
            recorder.record(
                "runtime_env.evicted", None, label=key, message=message, attributes={"size": size}
            )
            metrics.instrument("obsray_runtime_env_evicted_bytes_total").add(size, {})


def _expanded(value: str) -> str:
    """`$NAME` stays if the node has no such variable, since it may be part of a password."""
    return _VARIABLE.sub(
        lambda match: os.environ.get(match[1] or match[2], "" if match[1] else match[0]), value
    )


def _before(folders: list[str], variables: Mapping[str, str], name: str) -> str:
    return os.pathsep.join(filter(None, [*folders, variables.get(name)]))
