"""What an explainer returns, and the parts that an answer is built from."""

from collections.abc import Sequence
from typing import Any

import msgspec

from obsray.explain.evidence import Event, Record


class Section(msgspec.Struct):
    """Detail under an answer: a table, or text that is shown as it is."""

    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    text: str = ""


class Note(msgspec.Struct):
    """What a library adds to a diagnosis. Its advice, if it has any, replaces that of the diagnosis."""

    summary: str
    advice: str = ""


class Link(msgspec.Struct):
    """One entity on the way from a symptom to its cause."""

    entity: str
    entity_id: str
    label: str | None
    state: str | None
    reason: str | None
    summary: str
    trouble: bool = True
    """False for what is merely in the way, such as a healthy actor that holds a CPU."""

    @classmethod
    def to(cls, thing: Record | Event, reason: str | None, summary: str, trouble: bool = True) -> "Link":
        return cls(thing.entity, thing.entity_id or "", thing.label, thing.state, reason, summary, trouble)


class Diagnosis(msgspec.Struct):
    """What an explainer says of one entity."""

    summary: str
    reason: str | None = None
    """`None` keeps the record's reason; an empty string says that it no longer holds."""
    advice: str = ""
    """Empty passes on the advice of the cause."""
    cause: str | Record | None = None
    """The next entity towards the root: its id, or its record at the moment that matters."""
    sections: Sequence[Section] = ()
    trouble: bool = True
    through: Sequence[Link] = ()
    """Links between this entity and `cause` that need no explainer of their own."""
    as_of: int | None = None
    """Explain the cause from the history up to this time."""


class Problem(msgspec.Struct):
    """Everything that has one root cause."""

    severity: str
    reason: str | None
    summary: str
    advice: str
    root: Link
    affected: list["Affected"]


class Affected(msgspec.Struct):
    """Entities of one kind that suffer from a problem in the same way."""

    number: int
    example: Link
    """The latest of them, which is the one that was traced to the root."""
    same_label: bool = True
    """False if the others may have labels other than the example's."""
