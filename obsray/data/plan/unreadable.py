"""Under `max_errored_blocks`, leaves out the files that fail while a read is planned, before any task runs."""

from collections.abc import Callable

from obsray.data.exceptions import ReadError
from obsray.data.io.files import FileSource
from obsray.data.io.source import ReadRequest


def without_them(
    source: FileSource, request: ReadRequest, may_drop: Callable[[], bool]
) -> tuple[FileSource, list[ReadError]]:
    errors: list[ReadError] = []
    while True:
        try:
            source.works(request)
        except ReadError as error:
            # The first time, look at each file's footer: finding them one by one would read all again and again.
            found = {} if errors else _with_bad_footers(source)
            found = found or {path: error for path in source.files() if str(error).startswith(f"{path}: ")}
            if not found or len(found) == len(source.files()) or not all(may_drop() for _ in found):
                raise
            errors += found.values()
            source = source.with_files([file for file in source.listed if file.path not in found])
        else:
            return source, errors


def _with_bad_footers(source: FileSource) -> dict[str, ReadError]:
    found = {}
    for file in source.listed:
        try:
            source.with_files([file]).parts()
        except ReadError as error:
            found[file.path] = error
    return found
