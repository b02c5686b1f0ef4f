"""Running obsray's command, scripts, and programs from outside."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    """Skip on a user's machine; fail in CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed", allow_module_level=True)


def require_program(name):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or missing(name)


def require_module(name):
    """Checks without importing it."""
    if importlib.util.find_spec(name) is None:
        missing(name)


def _run(command, env, check, timeout, **options):
    done = subprocess.run(
        command, env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=timeout, **options
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_cli(*args, env=None, check=True, timeout=120, **options):
    return _run([sys.executable, "-m", "obsray", *map(str, args)], env, check, timeout, **options)


def cli_json(*args, **options):
    """The objects that a reading command prints."""
    return [json.loads(line) for line in run_cli(*args, "--format", "json", **options).stdout.splitlines()]


def write_script(source, folder):
    path = Path(folder) / f"script_{uuid.uuid4().hex[:6]}.py"
    path.write_text(textwrap.dedent(source))
    return path


def write_plugin(folder, name, source, entry_points):
    """A package of one module, which counts as installed wherever `folder` is on the path."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)


def run_script(source, folder, *args, env=None, check=True, timeout=120, **options):
    command = [sys.executable, str(write_script(source, folder)), *map(str, args)]
    return _run(command, env, check, timeout, **options)


class Program(subprocess.Popen):
    def __exit__(self, kind, *rest):
        """A test that fails does not wait for it."""
        if kind is not None:
            self.kill()
        return super().__exit__(kind, *rest)


def start_script(source, folder, *args, env=None, **options):
    """A running script, whose standard output is a pipe of text."""
    command = [sys.executable, "-u", str(write_script(source, folder)), *map(str, args)]
    environment = {**os.environ, **(env or {})}
    return Program(command, env=environment, stdout=subprocess.PIPE, text=True, **options)
