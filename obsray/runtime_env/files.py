"""Reading the files that an environment names: requirement lists and YAML."""

import codecs
import re
from pathlib import Path
from typing import Any

_MAX_BYTES = 4 << 20
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(?!\w+://|\$)(\S.*)")
_COMMENT = re.compile(r"(^|\s)#.*")


def text(where: str, path: str | Path) -> str:
    """UTF-8, or UTF-16 with its mark, which is what PowerShell's `>` writes."""
    try:
        with open(Path(path).expanduser(), "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{where}: cannot read {path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise ValueError(f"{where}: {path} is larger than {_MAX_BYTES >> 20} MiB")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{where}: {path}, line {line}, is not UTF-8 text") from None


def requirements(where: str, path: str | Path, reading: tuple[Path, ...] = ()) -> list[str]:
    """A file's requirements, with those of the files it includes: other nodes have none of these files."""
    path = Path(path).expanduser().resolve()
    if path in reading:
        raise ValueError(f"{where}: {path} includes itself")
    found = []
    for raw in text(where, path).replace("\\\n", " ").split("\n"):
        line = _COMMENT.sub("", raw).strip()
        if include := _INCLUDE.fullmatch(line):
            found += requirements(where, path.parent / include[1], (*reading, path))
        elif line:
            found.append(line)
    return list(dict.fromkeys(found))


def yaml_document(where: str, path: str | Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(text(where, path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{where}: {path}, line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{where}: {path}: {str(error).splitlines()[0]}") from None
