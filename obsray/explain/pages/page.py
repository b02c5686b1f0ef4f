"""A page is a function from a `View` to blocks.

A module of pages defines `PAGES`, a list of `Page`. It may define `PANELS`, from a kind of entity to a function
of its record and the view, whose blocks are added to the page of each such entity.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from obsray.base import settings
from obsray.explain.evidence import Evidence
from obsray.explain.pages.blocks import Block, Href
from obsray.explain.pages.periods import Period
from obsray.explain.pages.site import Site
from obsray.history.model import QueryError
from obsray.history.readers.history import History

T = TypeVar("T")

_WINDOWS = ("5m", "1h", "1d")
_MOST_WORDS = 8


class Asked(NamedTuple):
    """What the URL asks of one table."""

    prefix: str
    """What the names of the table's parameters begin with."""
    sort: str | None
    """A column's title."""
    descending: bool
    words: list[str]
    """In lower case. A row must hold them all."""
    page: int


@dataclass
class View:
    """One request: the history at that moment, and the URL's parameters that are not empty."""

    evidence: Evidence
    path: str
    query: Mapping[str, str]
    site: Site | None = None

    @property
    def history(self) -> History:
        return self.evidence.history

    def number(self, name: str) -> int | None:
        text = self.query.get(name)
        if text is not None and not (
            text.isascii() and text.isdigit() and len(text) < 20 and int(text) < 2**62
        ):
            raise QueryError(f"{name} must be a whole number, not {text!r}")
        return None if text is None else int(text)

    def settled(self, question: object, answer: Callable[[], T]) -> T:
        """Once the cluster has ended, the answer is found only once."""
        return answer() if self.site is None or self.evidence.live else self.site.remember(question, answer)

    def asked(self, key: str, sortable: Collection[str]) -> Asked:
        """`key` is the table's, or else its title."""
        prefix = f"{slug(key)}." if key else ""
        sort = self.query.get(f"{prefix}sort", "")
        column = sort.removeprefix("-")
        found = re.findall(r'"([^"]+)"|(\S+)', self.query.get(f"{prefix}q", "").lower())
        if len(found) > _MOST_WORDS:
            raise QueryError(f"search for at most {_MOST_WORDS} words. Put a longer phrase in double quotes.")
        words = [phrase or word for phrase, word in found]
        page = min(self.number(f"{prefix}page") or 1, 10**7)
        return Asked(prefix, column if column and column in sortable else None, column != sort, words, page)

    def period(self, start: int | None = None, end: int | None = None, finest: int = 0) -> Period:
        """The time that charts cover: the URL's zoom, else its `window`, else all from `start` to `end`."""
        end = end or self.evidence.now
        if start is None:
            segments = self.history.snapshot.segments("events")
            start = min((each.earliest for each in segments if each.rows and not each.kept), default=end)
        if window := self.query.get("window"):
            try:
                start = max(start, end - int(settings.duration(window) * 1e9))
            except (ValueError, OverflowError) as error:
                raise QueryError(f"window: {error}") from None
        start, end = self.number("from") or start, min(self.number("to") or end, self.evidence.now)
        return Period.between(min(start, end), end, finest)

    def windows(self) -> list[Href]:
        """Links that choose the period."""
        chosen, whole = (
            "zoom" if "from" in self.query else self.query.get("window"),
            {"from": None, "to": None},
        )
        return [
            Href(name or "all", self.but(window=name, **whole), name == chosen) for name in (*_WINDOWS, None)
        ]

    def but(self, **changes: object) -> str:
        """This page's URL with other parameters. `None` removes one."""
        return url(self.path, **{**self.query, **changes})


def slug(title: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower()))[:60]


def url(path: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{quote(path)}?{query}" if query else quote(path)


@dataclass
class Page:
    path: str
    title: str
    blocks: Callable[[View], Sequence[Block]]
    entities: tuple[str, ...] = ()
    """If given, the page is in the menu only once one of these has events."""
    place: int = 100
    """Where it stands in the menu. Below 0, it is not in the menu."""
    refreshes: bool = True
    """Whether it follows a running cluster."""
