"""What a runtime environment may say, its one normal form, and how a child inherits its parent's.

The normal form is plain JSON. Checking it again changes nothing.
"""

import base64
import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from obsray.runtime.environments.requirements import Requirements

Env = dict[str, Any]

DEFAULT_TIMEOUT = 600
INSTALLERS = ("pip", "uv", "conda")
ARCHIVES = (".zip", ".whl", ".tar.gz", ".tgz", ".tar.xz")
PICKLED_HOOK = "pickle:"

_SCHEMES = ("gcs", "file", "https", "http", "s3", "gs")
_IGNORED = ("_ray_commit", "_ray_release", "_inject_current_ray", "preload_modules")
_UNSUPPORTED = (
    "container",
    "image_uri",
    "java_jars",
    "nsight",
    "_nsight",
    "rocprof_sys",
    "_rocprof_sys",
    "mpi",
)


def validate(env: Mapping[str, Any] | None) -> Env:
    """The normal form. Requirement files and conda files are read now, on the machine that names them."""
    if env is None:
        return {}
    _expect("runtime_env", env, Mapping, "a dict")
    checked = {}
    working_dir = (
        os.fspath(folder) if isinstance(folder := env.get("working_dir"), str | os.PathLike) else None
    )
    for field, value in env.items():
        if value is None or field in _IGNORED:
            continue
        if field in _UNSUPPORTED:
            raise ValueError(f"runtime_env field {field!r} is not supported by obsray")
        if field not in _FIELDS:
            raise ValueError(f"runtime_env has no field {field!r}. Its fields are {', '.join(_FIELDS)}.")
        context = (working_dir or None,) if field in INSTALLERS else ()
        if normal := _FIELDS[field](f"runtime_env[{field!r}]", value, *context):
            checked[field] = normal
    if len(chosen := [field for field in (*INSTALLERS, "py_executable") if field in checked]) > 1:
        raise ValueError(
            f"runtime_env takes one of {' and '.join(chosen)}, because each chooses the interpreter"
        )
    return checked


def merge(parent: Env, child: Env) -> Env:
    """The child's fields replace the parent's, except that `env_vars` are combined."""
    if not parent or not child:
        return child or parent
    interpreters = (*INSTALLERS, "py_executable")
    replaced = interpreters if any(field in child for field in interpreters) else ()
    merged = {field: value for field, value in parent.items() if field not in replaced} | child
    if "env_vars" in parent and "env_vars" in child:
        merged["env_vars"] = parent["env_vars"] | child["env_vars"]
    return merged


def digest(env: Env) -> str:
    """Equal for environments that may share a worker. Empty for the empty environment."""
    return fingerprint(env) if env else ""


def fingerprint(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=8).hexdigest()


def is_uri(location: str) -> bool:
    scheme, separator, _ = location.partition("://")
    return bool(separator) and scheme.isalnum()


def _expect(where: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{where} must be {wanted}, not {type(value).__name__}")


def _text(where: str, value: Any) -> str:
    _expect(where, value, str | os.PathLike, "a string")
    text = str(os.fspath(value))
    if "\0" in text:
        raise ValueError(f"{where} contains a NUL character")
    return text


def _texts(where: str, value: Any) -> list[str]:
    _expect(where, value, list | tuple, "a list of strings")
    return [_text(f"{where}[{index}]", item) for index, item in enumerate(value)]


def _flag(where: str, value: Any) -> bool:
    _expect(where, value, bool, "true or false")
    return bool(value)


def _options(where: str, value: Any, readers: Mapping[str, Callable[[str, Any], Any]]) -> Env:
    _expect(where, value, Mapping, "a dict")
    for key in value:
        if key not in readers:
            raise ValueError(f"{where} has no key {key!r}. Its keys are {', '.join(readers)}.")
    return {key: readers[key](f"{where}[{key!r}]", item) for key, item in value.items() if item is not None}


def _env_vars(where: str, value: Any) -> dict[str, str]:
    _expect(where, value, Mapping, "a dict of strings")
    for name, text in value.items():
        _expect(f"each name in {where}", name, str, "a string")
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{where}: {name!r} cannot name an environment variable")
        _expect(f"{where}[{name!r}]", text, str, "a string")
        _text(f"{where}[{name!r}]", text)
    return dict(value)


def _location(where: str, value: Any) -> str:
    location = _text(where, value)
    if is_uri(location):
        if (scheme := location.partition("://")[0]) not in _SCHEMES:
            raise ValueError(f"{where}: {scheme}:// is not supported. Use a local path or one of {_SCHEMES}.")
        if not location.partition("?")[0].endswith(ARCHIVES):
            raise ValueError(f"{where}: a URI must name an archive ({', '.join(ARCHIVES)})")
    return location


def _py_modules(where: str, value: Any) -> list[str]:
    _expect(where, value, list | tuple, "a list")
    places = [_module_path(where, item) if isinstance(item, ModuleType) else item for item in value]
    return [_location(f"{where}[{index}]", place) for index, place in enumerate(places)]


def _module_path(where: str, module: ModuleType) -> str:
    paths = list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None)]
    if len(paths) != 1 or not isinstance(paths[0], str):
        raise ValueError(f"{where}: module {module.__name__} is not one file or one folder")
    return paths[0]


def _list_or_file(where: str, value: Any) -> list[str] | str:
    return _text(where, value) if isinstance(value, str | os.PathLike) else _texts(where, value)


def _requirements(
    where: str, given: list[str] | str, working_dir: str | None, folder: Path | None = None
) -> Env:
    found = Requirements(where, working_dir)
    if isinstance(given, str):
        found.add_file(given)
    else:
        found.add_lines(given, folder)
    return found.normal_form()


def _installer(tool: str, options_key: str) -> Callable[[str, Any, str | None], Env]:
    readers = {
        "packages": _list_or_file,
        "constraints": _texts,
        "folder": _text,
        f"{tool}_check": _flag,
        f"{tool}_version": _text,
        options_key: _texts,
    }

    def read(where: str, value: Any, working_dir: str | None) -> Env:
        _expect(where, value, Mapping | list | tuple | str | os.PathLike, "a list, a file's path or a dict")
        if isinstance(value, Mapping):
            options = _options(where, value, readers)
        else:
            options = {"packages": _list_or_file(where, value)}
        if "packages" not in options:
            raise ValueError(f"{where} needs the key 'packages'")
        found = _requirements(where, options["packages"], working_dir)
        if constraints := [*options.get("constraints", ()), *found.get("constraints", ())]:
            found["constraints"] = constraints
        return options | found if found["packages"] else {}

    return read


def _conda(where: str, value: Any, working_dir: str | None) -> str | Env:
    _expect(where, value, Mapping | str | os.PathLike, "a dict, an environment's name or a YAML file's path")
    folder = None
    if not isinstance(value, Mapping):
        name = _text(where, value)
        if not name.lower().endswith((".yml", ".yaml")):
            return name
        from obsray.base import yaml_files

        value, folder = yaml_files.read(where, name, ("name", "channels/*")), Path(name).expanduser().parent
        if not isinstance(value, Mapping):
            raise ValueError(f"{where}: {name} is no environment file: it needs `dependencies`")

    def from_pip(where: str, item: Any) -> Env:
        given = _options(where, item, {"pip": _texts, "constraints": _texts, "folder": _text})
        found = _requirements(where, given.get("pip", []), working_dir, folder)
        return given | {"pip": found.pop("packages")} | found

    def dependencies(where: str, items: Any) -> list[Any]:
        _expect(where, items, list | tuple, "a list")
        return [from_pip(where, item) if isinstance(item, Mapping) else _text(where, item) for item in items]

    readers = {"name": _text, "prefix": _text, "channels": _texts, "dependencies": dependencies}
    wanted = _options(where, value, readers)
    return {key: wanted[key] for key in ("channels", "dependencies") if key in wanted}


def _timeout(where: str, value: Any) -> int:
    if isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            value = int(float(value)) if float(value).is_integer() else value
    _expect(where, value, int, "a whole number of seconds")
    if value <= 0 and value != -1:
        raise ValueError(f"{where} must be positive, or -1 for no limit")
    return int(value)


def _config(where: str, value: Any) -> Env:
    return _options(
        where, value, {"setup_timeout_seconds": _timeout, "eager_install": _flag, "log_files": _texts}
    )


def _setup_hook(where: str, value: Any) -> str:
    if not callable(value):
        return _text(where, value)
    from obsray.base import pickling

    return PICKLED_HOOK + base64.b64encode(pickling.dumps(value)).decode()


_FIELDS: dict[str, Callable[..., Any]] = {
    "env_vars": _env_vars,
    "working_dir": _location,
    "py_modules": _py_modules,
    "excludes": _texts,
    "pip": _installer("pip", "pip_install_options"),
    "uv": _installer("uv", "uv_pip_install_options"),
    "conda": _conda,
    "py_executable": _text,
    "worker_process_setup_hook": _setup_hook,
    "config": _config,
}
