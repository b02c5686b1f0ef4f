"""What explainers and detectors return, and the parts that an answer is built from."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Finding(msgspec.Struct, kw_only=True):
    """One problem. `entity`, `entity_id` and `label` are its culprit's."""

    id: str = ""
    reason: str = ""
    severity: str = "warning"
    summary: str
    advice: str
    key: str
    """Findings of one reason with the same key are the same problem. It holds no figure that changes."""
    entity: str
    entity_id: str
    label: str | None = None
    job_id: str | None = None
    """The finding ends with this job."""
    node_id: str | None = None
    since: int
    until: int | None = None
    """A detector sets this for a problem that is already over."""
    ending: str | None = None
    """CLEARED, JOB_ENDED, or the reason for which the cluster ended."""
    number: int = 1
    affected: list[str] = []
    """The ids of other entities that have the problem, or suffer from it."""
    evidence: dict[str, Any] = {}

    @property
    def open(self) -> bool:
        return self.until is None

    def as_successor_of(self, earlier: "Finding | None") -> "Finding":
        """With an id that depends only on its key's past, so that `why` and the watcher choose the same."""
        seed = f"{self.key} {earlier.id if earlier else ''}".encode(errors="replace")
        return msgspec.structs.replace(self, id=hashlib.blake2b(seed, digest_size=8).hexdigest())


class Remark(NamedTuple):
    """What a detector saw and cannot judge. `why` shows it beside what was checked."""

    text: str


class Check(msgspec.Struct):
    """One kind of trouble that `why` has looked for."""

    reason: str | None
    what: str
    complete: bool = True
    note: str = ""
    """What could not be checked, or what was seen and cannot be judged."""


class Problem(msgspec.Struct):
    """Everything that has one root cause."""

    severity: str
    reason: str | None
    summary: str
    advice: str
    root: Link
    affected: list["Affected"]
    finding: Finding | None = None
    """Set if a detector found it. `root` is then its culprit."""


class Affected(msgspec.Struct):
    """Entities of one kind that suffer from a problem in the same way."""

    number: int
    example: Link
    """The latest of them, which is the one that was traced to the root."""
    same_label: bool = True
    """False if the others may have labels other than the example's."""
