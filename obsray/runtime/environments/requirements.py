"""Making pip's requirements ready for a node that does not have the files that they name.

The installer reads every line itself. Here, only the lines that name a local file are touched: the files of
`-r` and `-c` are read in their place, and other relative paths are made to mean the same on the node.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from obsray.base import files

_WORKING_DIR = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
_COMMENT = re.compile(r"(^|\s+)#.*")
# pip accepts any prefix of a long option that is not ambiguous.
_OPTION = re.compile(r"(-[rcf]|--(?:requirem|cons|find)[\w-]*)[\s=]*(\S.*)")
_LOCAL_PROJECT = re.compile(r"(?:-e\s*|--editable[\s=]+)?(\.[^\s\[;]*|[^\s\[;:@$/][^\s\[;:@$]*)")


class Requirements:
    """Collects the lines of one list or file, and of all that it includes."""

    def __init__(self, where: str, working_dir: str | None) -> None:
        self._where = where
        self._has_working_dir = working_dir is not None
        folder = os.path.expanduser(working_dir or os.curdir)
        self._root = Path(folder).resolve() if os.path.isdir(folder) else None
        """What the installer's current folder will hold. `None` for an archive or a URI."""
        self._needs_root = False
        self._packages: dict[str, None] = {}
        self._constraints: dict[str, None] = {}
        self._read: dict[tuple[Path, bool], bool] = {}
        """Each file, as constraints or not, and whether its end has been reached."""

    def normal_form(self) -> dict[str, Any]:
        """`folder` is where the installer runs if the environment turns out to inherit no `working_dir`."""
        found: dict[str, Any] = {"packages": list(self._packages)}
        if self._constraints:
            found["constraints"] = list(self._constraints)
        if self._needs_root and not self._has_working_dir:
            found["folder"] = str(self._root)
        return found

    def add_file(self, path: str | Path, *, constrains: bool = False) -> None:
        path = Path(os.path.abspath(os.path.expanduser(path)))
        key = (path.resolve(), constrains)
        if self._read.get(key) is False:
            raise ValueError(f"{self._where}: {path} includes itself")
        if key not in self._read:
            self._read[key] = False
            for line in _logical_lines(files.text(self._where, path, may_declare=True)):
                self._add(line, path.parent, constrains, is_listed=False)
            self._read[key] = True

    def add_lines(self, lines: Iterable[str], folder: Path | None = None) -> None:
        """Of a list. A file that it names and that is not here is left for the node to find."""
        for line in lines:
            self._add(line, folder or self._root, False, is_listed=True)

    def _add(self, line: str, folder: Path | None, constrains: bool, *, is_listed: bool) -> None:
        if option := _OPTION.fullmatch(line):
            name, rest = self._first_word(option[2], line)
            kind, expanded = option[1].lstrip("-")[0], os.path.expanduser(os.path.expandvars(name))
            if kind != "f" and folder and os.path.isfile(folder / expanded):
                name = expanded  # Otherwise a leading variable is left to the node.
            if not name.startswith(("$", "file:")) and "://" not in name:
                name = expanded
                path = folder / name if folder else None
                if path and kind != "f" and (path.exists() or not is_listed):
                    return self.add_file(path, constrains=kind == "c")
                if not os.path.isabs(name):
                    place = self._on_the_node(path) if path and path.exists() else f"{_WORKING_DIR}/{name}"
                    line = f"{option[1]} {shlex.join([place, *rest])}"
        elif (project := _LOCAL_PROJECT.match(line)) and re.search(r"^\.|/|\.(whl|zip|gz)$", project[1]):
            # pip takes these from its current folder.
            self._needs_root |= self._root is not None and (self._root / project[1]).exists()
        (self._constraints if constrains else self._packages)[line] = None

    def _first_word(self, text: str, line: str) -> tuple[str, list[str]]:
        try:
            first, *rest = shlex.split(_COMMENT.sub("", text))
        except ValueError as error:
            raise ValueError(f"{self._where}: cannot read the line {line!r}: {error}") from None
        return first, rest

    def _on_the_node(self, path: Path) -> str:
        path = path.resolve()
        if self._root is not None and path.is_relative_to(self._root):
            self._needs_root = True
            return f"{_WORKING_DIR}/{path.relative_to(self._root)}"
        return str(path)


def _logical_lines(text: str) -> Iterator[str]:
    """A backslash joins a line to the next, unless it ends a line that is a comment."""
    parts: list[str] = []
    for raw in (*text.split("\n"), ""):
        is_comment = raw.lstrip().startswith("#")
        if raw.endswith("\\") and not is_comment:
            parts.append(raw[:-1])
            continue
        if line := _COMMENT.sub("", "".join([*parts, "" if is_comment else raw])).strip():
            yield line
        parts = []
