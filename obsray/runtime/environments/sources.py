"""A local folder or file as a package: which files belong to it, its name, and its archive."""

import hashlib
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from pathspec import GitIgnoreSpec

from obsray.runtime.environments import spec
from obsray.telemetry.catalogue.runtime_env import IGNORE_GITIGNORE, PACKAGE_LIMIT

ALWAYS_EXCLUDED = (".git", ".venv", "venv", "__pycache__")

Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


class Source:
    """A `working_dir` is packed without its own folder name, and a module with it."""

    def __init__(self, field: str, location: str, excludes: Sequence[str]) -> None:
        self._where = f"runtime_env[{field!r}]"
        self._path = path = Path(os.path.abspath(os.path.expanduser(location)))
        self._packed = path.is_file() and path.name.endswith(spec.ARCHIVES)
        if not path.exists():
            raise ValueError(f"{self._where}: {path} does not exist")
        if path.is_dir():
            self._root = path if field == "working_dir" else path.parent
            found = _walk(path, (), (path, GitIgnoreSpec.from_lines([*ALWAYS_EXCLUDED, *excludes])), ())
        elif self._packed or (field == "py_modules" and path.suffix == ".py"):
            self._root, found = path.parent, iter([path])
        else:
            kinds = "a folder, an archive" + (" or a .py file" if field == "py_modules" else "")
            raise ValueError(f"{self._where}: {path} is not {kinds}")
        try:
            self._members = self._within_limit(found)
            self.name = f"_obsray_pkg_{self._hash()}" + (
                f"_{path.name}" if path.suffix == ".whl" else self._suffix()
            )
        except OSError as error:
            raise ValueError(
                f"{self._where}: cannot read {error.filename}: {error.strerror}. Name it in `excludes`."
            ) from None

    def _suffix(self) -> str:
        return next(end for end in spec.ARCHIVES if self._path.name.endswith(end)) if self._packed else ".zip"

    def _within_limit(self, found: Iterator[Path]) -> list[Path]:
        sizes: dict[Path, int] = {}
        total, limit = 0, PACKAGE_LIMIT.get()
        for path in found:
            sizes[path] = path.stat().st_size if path.is_file() else 0
            total += sizes[path]
            if total > limit:
                largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
                names = ", ".join(f"{p.relative_to(self._root)} ({sizes[p]:,} bytes)" for p in largest)
                raise ValueError(
                    f"{self._where}: {self._path} is more than {limit:,} bytes ({PACKAGE_LIMIT.variable}). "
                    f"Leave files out with `excludes` or .gitignore. The largest so far: {names}."
                )
        return list(sizes)

    def _hash(self) -> str:
        whole = hashlib.sha256()
        for path in self._members:
            whole.update(os.fsencode(path.relative_to(self._root)) + b"\0")
            if path.is_file():
                with open(path, "rb") as file:
                    whole.update(hashlib.file_digest(file, "sha256").digest())
                whole.update(b"x" if path.stat().st_mode & 0o100 else b"-")
        return whole.hexdigest()[:32]

    def open(self) -> BinaryIO:
        if self._packed:
            return open(self._path, "rb")
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with zipfile.ZipFile(
            file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive:
            for path in self._members:
                archive.write(path, path.relative_to(self._root))
        file.seek(0)
        return file


def _walk(
    folder: Path, rules: Rules, excludes: tuple[Path, GitIgnoreSpec], above: tuple[Path, ...]
) -> Iterator[Path]:
    """Links are followed, since their targets are not on other nodes; one to a folder above is left out."""
    if (real := folder.resolve()) in above:
        return
    for name in (".rayignore",) if IGNORE_GITIGNORE.get() else (".gitignore", ".rayignore"):
        if (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", "replace").splitlines()
            rules = (*rules, (folder, GitIgnoreSpec.from_lines(lines)))
    for path in sorted(folder.iterdir()):
        if (path.is_dir() or path.is_file()) and not _ignored(path, (*rules, excludes)):
            yield path
            if path.is_dir():
                yield from _walk(path, rules, excludes, (*above, real))


def _ignored(path: Path, rules: Rules) -> bool:
    """As in git, the nearest rule that speaks of a path decides."""
    ending = "/" if path.is_dir() else ""
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(f"{path.relative_to(base)}{ending}").include
        if verdict is not None:
            return verdict
    return False
