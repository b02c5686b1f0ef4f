"""What a page is made of. `templates/blocks.html` has a macro for each, and escapes all text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from obsray.explain.answers import Explanation, Report
from obsray.explain.attempts import Attempt
from obsray.explain.profiles.model import Profile


@dataclass
class Ref:
    """A link to an entity's page. With no `entity`, the id is looked up when the link is followed."""

    entity: str | None
    entity_id: str | None
    label: str | None = None


@dataclass
class Href:
    text: str
    url: str
    current: bool = False


@dataclass
class State:
    """A state, a reason or a severity, coloured by what it means."""

    text: str | None
    tone: str | None = None


@dataclass
class Time:
    nanoseconds: int | None


@dataclass
class Duration:
    nanoseconds: float | None


@dataclass
class Size:
    bytes: float | None


@dataclass
class Output:
    """A line of output with its traceback, if it has one. `marked` words are highlighted."""

    text: str
    traceback: str = ""
    marked: Sequence[str] = ()
    tone: str | None = None


@dataclass
class Bar:
    used: float
    total: float
    text: str = ""


Cell = Any
"""Text, a number, `None`, one of the classes above, or a list of cells."""


@dataclass
class Stats:
    """Large figures in a row: a name, a value, and perhaps a URL."""

    items: Sequence[tuple[str, Cell] | tuple[str, Cell, str]]


@dataclass
class Table:
    """Give it all the rows. The dashboard sorts, searches and pages them as the URL asks."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    empty: str = "None."
    links: Sequence[Href] = ()
    """Under the table: other pages of it, or where there is more."""
    note: str = ""
    lead: str = ""
    """Above the table: what it shows, in sentences."""
    paged: "Paged | None" = None
    """Set by a page that has too many rows to give, and so has answered `View.asked` itself."""
    page_size: int = 25
    key: str | None = None
    """What its parameters in the URL begin with. By default it is made from the title."""


@dataclass
class Paged:
    """What is known of the rows that a table was not given."""

    total: int | None
    """How many match. `None` if they were not counted."""
    more: bool = False
    """Whether another page follows, if they were not counted."""
    sortable: Collection[str] | None = None
    """The columns that can be sorted by, if not all can."""
    pinned: Mapping[str, object] = field(default_factory=dict)
    """Parameters that keep later pages still while new rows arrive."""


@dataclass
class Facts:
    title: str
    items: Sequence[tuple[str, Cell]]


@dataclass
class Text:
    title: str
    text: str


@dataclass
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    tone: str | None = None
    """ok, warning, error or quiet. By default, the next of the palette."""


@dataclass
class Chart:
    title: str
    series: Sequence[Series]
    x: Literal["time", "number"] = "time"
    step: bool = False
    filled: bool = False
    empty: str = "Nothing to draw yet."
    unit: Literal["", "bytes", "seconds"] = ""


@dataclass
class Field:
    name: str
    hint: str
    choices: Sequence[str] = ()


@dataclass
class Filters:
    """A form whose values are the page's URL parameters, and links that set the commonest."""

    fields: Sequence[Field]
    shortcuts: Sequence[Href] = ()
    kept: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Heading:
    title: str
    kind: str = ""
    beside: Sequence[Cell] = ()


@dataclass
class Why:
    answer: Explanation


@dataclass
class Attention:
    report: Report


@dataclass
class Timeline:
    """Attempts by node and worker. Where many are too close to tell apart, one stands for them all."""

    attempts: Sequence[Attempt]
    start: int
    end: int
    links: Sequence[Href] = ()
    note: str = ""
    counts: Sequence[int] = ()
    """How many attempts each stands for. By default, one."""


@dataclass
class Flame:
    profile: Profile
    links: Sequence[Href] = ()


@dataclass
class Editor:
    """A form with one box for a long text, which is the URL's parameter `name`."""

    name: str
    hint: str
    action: str
    links: Sequence[Href] = ()


Block = Stats | Table | Facts | Text | Chart | Filters | Heading | Why | Attention | Timeline | Flame | Editor
