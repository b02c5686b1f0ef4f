"""A new interpreter on top of the node's: it sees the node's packages after its own, and cannot change them.

So obsray is the same version on both sides, and only what differs is installed. To replace a package, pip
removes the old one wherever it sees it, except from inside a virtual environment. So only a virtual
environment may be shown the node's packages.
"""

import contextlib
import os
import shlex
import site
import sys
import sysconfig
import venv
from pathlib import Path

IS_VIRTUAL = "import sys; assert sys.prefix != sys.base_prefix, 'pip could remove packages of the node'"
"""A program that fails unless its interpreter passes pip's test for a virtual environment."""


def create_venv(prefix: Path) -> None:
    venv.EnvBuilder(symlinks=True).create(prefix)
    inherit(prefix)


def make_virtual(prefix: Path) -> None:
    """Turn a whole installation, such as conda makes, into a virtual environment whose base is itself.

    A separate one on top would hide the node's packages from conda's scripts, and conda's data files from
    packages that look under `sys.prefix`.
    """
    (prefix / ".base").symlink_to(".")
    (prefix / "pyvenv.cfg").write_text(f"home = {prefix}/.base/bin\ninclude-system-site-packages = false\n")


def inherit(prefix: Path) -> None:
    _show_packages(prefix)
    _adopt_scripts(prefix)


def _show_packages(prefix: Path) -> None:
    folders = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    folders = list(dict.fromkeys([*site.getsitepackages(), *folders]))
    own = prefix / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    own.mkdir(parents=True, exist_ok=True)
    # Read last of the .pth files, and `addsitedir` so that the node's editable installs work too.
    (own / "zz_obsray_node.pth").write_text(
        "".join(f"import site; site.addsitedir({f!a})\n" for f in folders)
    )


def _adopt_scripts(prefix: Path) -> None:
    """Run the node's Python commands with the new interpreter. Else `pip` would install into the node's."""
    python = shlex.quote(str(prefix / "bin" / "python"))
    commands = dict.fromkeys(("pip", "pip3", f"pip{sysconfig.get_python_version()}"), "-P -m pip")
    for script in Path(sysconfig.get_path("scripts")).glob("*"):
        if _runs_on_the_nodes_python(script):
            commands.setdefault(script.name, shlex.quote(str(script)))
    for name, arguments in commands.items():
        with contextlib.suppress(FileExistsError), open(prefix / "bin" / name, "x") as file:
            file.write(f'#!/bin/sh\nexec {python} {arguments} "$@"\n')
            os.fchmod(file.fileno(), 0o755)


def _runs_on_the_nodes_python(script: Path) -> bool:
    try:
        with open(script, "rb") as file:
            # Where the path is too long for the first line, installers put it on the second.
            start = b"".join(file.read(4096).splitlines()[:2])
    except OSError:
        return False
    return start.startswith(b"#!") and os.fsencode(Path(sys.executable).with_name("python")) in start
