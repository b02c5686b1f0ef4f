"""A page is a function from a `View` to blocks.

A module of pages defines `PAGES`, a list of `Page`. It may define `PANELS`, from a kind of entity to a function
of its record and the view, whose blocks are added to the page of each such entity.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from obsray.events import QueryError
from obsray.explain.evidence import Evidence
from obsray.explain.pages.blocks import Block
from obsray.history.readers.history import History


@dataclass
class View:
    """One request: the history at that moment, and the URL's parameters that are not empty."""

    evidence: Evidence
    path: str
    query: Mapping[str, str]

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

    def but(self, **changes: object) -> str:
        """This page's URL with other parameters. `None` removes one."""
        return url(self.path, **{**self.query, **changes})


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
    """Where it stands in the menu."""
