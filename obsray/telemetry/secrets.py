"""Recognising environment values in a text later, without keeping them.

A process records a fingerprint of each value. The hashes in it are keyed with the cluster's token, which is never
in the history, so someone who has only the history cannot try guesses against them.
"""

import functools
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from obsray.telemetry import recorder

HIDDEN = "***"
SECRET_NAME = re.compile(r"pass(?:word|wd|phrase)|secret|token|credential|api.?key|access.?key|auth\b", re.I)

_SHORTEST, _SHORTEST_SECRET, _SHORTEST_PART = 6, 4, 12
"""Shorter values, such as `1` and `true`, are in every text."""
_MOST = 2000
_LONGEST_MARK = 32
_ORDINARY = re.compile(
    r"_|HOME|(OLD)?PWD|(PYTHON)?PATH|LANG|LC_\w+|TERM|SHELL|USER|LOGNAME|HOSTNAME|TMPDIR|TZ|VIRTUAL_ENV|CONDA_PREFIX"
    r"|OBSRAY_(HOME|ADDRESS|JOB_CONFIG)"
)
"""Variables that only say where a program ran. Hiding them would hide the file names in every traceback."""
_LOOKS_SECRET = re.compile(
    rf"""((?:{SECRET_NAME.pattern})\w{{0,40}}(?:=["']?|["']: ?["'])|\bBearer |://[^\s/:@]{{0,100}}:(?=[^\s/@]{{1,200}}@))"""
    r"""[^\s"'&@,;)]{4,}""",
    re.I,
)
_CUT = re.compile(r"…|\n\[\d+ characters cut]")
_WORD_AFTER_CUT = re.compile(r"(?<= characters cut]\n)\S+")
"""Where a text was shortened, a part of a value may be left, which its whole hash does not match."""

_recorded: set[str] = set()


def record(environment: Mapping[str, str], token: str) -> None:
    """Write the fingerprints that this process has not written for this cluster yet."""
    if new := sorted(fingerprints(environment, token) - _recorded):
        _recorded.update(new)
        for start in range(0, len(new), _MOST):
            recorder.record(
                "environment.fingerprinted", None, attributes={"fingerprints": new[start : start + _MOST]}
            )


def fingerprints(environment: Mapping[str, str], token: str) -> set[str]:
    key = _key(token)
    return {
        f"{len(text)}:{_hash(text[:_SHORTEST_SECRET], key, 2)}:{_hash(text, key, 8)}"
        for name, value in environment.items()
        if not _ORDINARY.fullmatch(name)
        and len(value) >= (_SHORTEST_SECRET if SECRET_NAME.search(name) else _SHORTEST)
        for text in set(_forms(value))
        if len(text) >= _SHORTEST_SECRET
    }


def _forms(value: str) -> Iterator[str]:
    """A value as programs write it, and the parts of it that may be written alone."""
    yield from (value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1])
    yield quote(value, safe="", errors="replace")
    for password in re.findall(r"://[^\s/:@]*:([^\s/@]+)@", value):
        yield from (password, unquote(password))
    separators = r"""[\s,;"'=&?/@]+""" if "://" in value else r"""[\s,;"'=]+"""
    for part in (*value.splitlines(), *re.split(separators, value)):
        if len(part) >= _SHORTEST_PART:
            yield part


def _key(token: str) -> bytes:
    return hashlib.blake2b(token.encode(errors="replace"), person=b"fingerprints").digest()


def _hash(text: str, key: bytes, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), key=key, digest_size=size).hexdigest()


class Secrets:
    """Hides the token, the values of an environment, and the values that have these fingerprints."""

    def __init__(self, token: str, environment: Mapping[str, str], recorded: Iterable[str] = ()) -> None:
        self._key = _key(token)
        self._known: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for each in (*recorded, *fingerprints({**environment, "the token": token}, token)):
            length, start, whole = each.split(":")
            self._known[start][int(length)].add(whole)
        self._starting_with = functools.cache(lambda start: self._known.get(_hash(start, self._key, 2)))

    def hide(self, text: str) -> str:
        pieces, shown_from = list[str](), 0
        for start, end in self._places(text):
            if start >= shown_from:
                pieces += (text[shown_from:start], HIDDEN)
            shown_from = max(shown_from, end)
        text = "".join(pieces) + text[shown_from:]
        return _WORD_AFTER_CUT.sub("", _LOOKS_SECRET.sub(rf"\1{HIDDEN}", text))

    def _places(self, text: str) -> Iterator[tuple[int, int]]:
        for start in range(len(text) - _SHORTEST_SECRET + 1):
            for length, hashes in (self._starting_with(text[start : start + _SHORTEST_SECRET]) or {}).items():
                if _hash(text[start : start + length], self._key, 8) in hashes:
                    yield start, start + length
                elif cut := _CUT.search(text, start, start + length + _LONGEST_MARK):
                    yield from [(start, cut.start())] if cut.start() < start + length else []
