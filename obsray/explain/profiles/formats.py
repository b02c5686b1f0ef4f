"""A profile as a file: a flame graph, speedscope's JSON, or pprof."""

import gzip
import json
from collections.abc import Callable, Hashable

from obsray.base.version import __version__
from obsray.explain.profiles import flame
from obsray.explain.profiles.model import Profile
from obsray.history.model import QueryError


def speedscope(profile: Profile) -> bytes:
    """Two views: all the time, and CPU time alone."""
    frames: dict[tuple[str, str, int], int] = {}
    paths = [
        [frames.setdefault((each.function, each.file, each.line), len(frames)) for each in spent.stack]
        for spent in profile.spent
    ]
    views = []
    for name, column in (("all time", "seconds"), ("CPU time", "cpu_seconds")):
        weights = [getattr(spent, column) for spent in profile.spent]
        views.append({
            "type": "sampled", "name": f"{profile.title}: {name}", "unit": "seconds", "startValue": 0,
            "endValue": sum(weights), "samples": [path for path, weight in zip(paths, weights, strict=True) if weight],
            "weights": list(filter(None, weights)),
        })  # fmt: skip
    return json.dumps({
        "$schema": "https://www.speedscope.app/file-format-schema.json", "name": profile.title,
        "exporter": f"obsray {__version__}", "activeProfileIndex": 0, "profiles": views,
        "shared": {"frames": [{"name": name, "file": file, "line": line} for name, file, line in frames]},
    }).encode()  # fmt: skip


def pprof(profile: Profile) -> bytes:
    """The numbers are those of the fields in pprof's `profile.proto`."""
    strings, functions, locations = {"": 0}, dict[Hashable, int](), dict[Hashable, int]()

    def string(text: str) -> int:
        return strings.setdefault(text, len(strings))

    parts = [_field(1, _numbers({1: string(kind), 2: string("nanoseconds")})) for kind in ("cpu", "wall")]
    for spent in profile.spent:
        for frame in spent.stack:
            if (key := (frame.function, frame.file, frame.first_line)) not in functions:
                functions[key] = len(functions) + 1
                name, file = string(frame.function), string(frame.file)
                parts.append(_field(5, _numbers({1: functions[key], 2: name, 4: file, 5: frame.first_line})))
            if frame not in locations:
                locations[frame] = len(locations) + 1
                line = _field(4, _numbers({1: functions[key], 2: frame.line}))
                parts.append(_field(4, _numbers({1: locations[frame]}) + line))
        path = b"".join(_varint(locations[frame]) for frame in reversed(spent.stack))
        values = b"".join(_varint(round(seconds * 1e9)) for seconds in (spent.cpu_seconds, spent.seconds))
        parts.append(_field(2, _field(1, path) + _field(2, values)))
    parts.append(_numbers({14: string("wall")}))
    return gzip.compress(b"".join([*parts, *(_field(6, text.encode()) for text in strings)]), mtime=0)


def _varint(number: int) -> bytes:
    return bytes([max(number, 0)]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _numbers(fields: dict[int, int]) -> bytes:
    return b"".join(_varint(number << 3) + _varint(value) for number, value in fields.items())


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


_WRITERS: dict[str, Callable[[Profile], bytes]] = {
    ".html": lambda profile: flame.page(profile).encode(errors="replace"),
    ".speedscope.json": speedscope,
    ".pprof": pprof,
}


def writer_for(file_name: str) -> Callable[[Profile], bytes]:
    for ending, writer in _WRITERS.items():
        if file_name.lower().endswith(ending):
            return writer
    raise QueryError(
        f"the name {file_name!r} must end in .html, .speedscope.json or .pprof, which chooses the format."
    )
