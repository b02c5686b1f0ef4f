"""Running a program on the other engine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from obsray.base import layout
from obsray.bridge.address import URL_VARIABLE, ray_variables
from obsray.runtime.node import launch

_HERE = Path(__file__).parent


def _first_on_path(folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def on_obsray(python: str, arguments: Sequence[str]) -> NoReturn:
    """Become the program."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(python, [python, *arguments], os.environ | _first_on_path(_HERE / "path"))


def has_ray(python: str) -> bool:
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ('ray', 'aiohttp'))))"
    return subprocess.run([python, "-c", probe], capture_output=True).returncode == 0


def on_ray(python: str, arguments: Sequence[str]) -> int:
    """Returns the program's exit status, as a shell would give it."""
    with tempfile.TemporaryDirectory(prefix="obsray-") as folder, _bridge() as variables:
        package = Path(folder, "obsray")
        package.mkdir()
        for name in ("alias.py", "guest.py"):
            shutil.copy(_HERE / name, package)
        shutil.copy(_HERE / "guest_site.py", Path(folder, "sitecustomize.py"))
        (package / "__init__.py").write_text("from . import guest\n\nguest.activate()\n")
        program = subprocess.Popen(
            [python, *arguments], env=os.environ | variables | _first_on_path(Path(folder))
        )
        # The terminal sends Ctrl-C to the program too, which decides whether it ends.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        status = program.wait()
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _bridge() -> Iterator[dict[str, str]]:
    """Ray's variables: for the ingest-only head that runs here, or for one that lasts as long as this."""
    heads = [
        node
        for node in layout.running_nodes()
        if node.detached and not (node.raylet_address or node.head.shared)
    ]
    if URL_VARIABLE in os.environ:
        yield {}
    elif heads:
        yield ray_variables(heads[-1].head, launch.folder_of(heads[-1]).token() or "")
    elif os.environ.get("RAY_ADDRESS", "local") != "local":
        launch.warn(
            "this run is not recorded, since a Ray cluster is told where to send its events when it starts. "
            "Run `obsray start --head --ingest-only`, and start Ray with the variables that it prints."
        )
        yield {}
    else:
        node = launch.start_node(launch.NodeOptions(ingest_only=True, parent_pid=os.getpid()))
        try:
            yield ray_variables(node.head, launch.folder_of(node).token() or "")
        finally:
            sys.stdout.flush()
            launch.stop_node(node)
