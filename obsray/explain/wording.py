"""Figures and names as they read in a sentence."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Protocol

from obsray.base.formatting import count as count, duration as duration, size as size
from obsray.base.ids import TASK_ID_LENGTH, short as short
from obsray.explain import hooks

SECOND = 1_000_000_000

_PLAIN_OPENINGS = ("a", "an", "every", "it", "its", "needs", "no", "node", "the", "this", "waits", "worker")
_PLURALS = {"is": "are", "was": "were", "has": "have"}
_STATES = {
    "PENDING": "is waiting", "DEAD": "died", "FAILED": "failed", "FINISHED": "finished", "SUCCEEDED": "succeeded",
    "RESCHEDULING": "is waiting to be placed again", "CANCELLED": "was cancelled", "STOPPED": "was stopped",
    "LOST": "was lost", "REMOVED": "was removed", None: "has no recorded state",
}  # fmt: skip


class Named(Protocol):
    """Anything that stands for an entity: a record, an event or a link."""

    @property
    def entity(self) -> str: ...
    @property
    def entity_id(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


def amount(resource: str, quantity: float) -> str:
    return size(quantity) if resource.endswith("memory") else f"{quantity:g}"


def resources(quantities: Mapping[str, float] | None) -> str:
    listed = [f"{name}: {amount(name, value)}" for name, value in (quantities or {}).items() if value]
    return ", ".join(listed) or "no resources"


def listing(items: Iterable[str], most: int = 5) -> str:
    parts = list(items)
    if len(parts) > most:
        parts[most - 1 :] = [f"{len(parts) - most + 1:,} more"]
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def noun(entity: str) -> str:
    return entity.replace("_", " ")


def state(name: str | None, number: int = 1) -> str:
    """A state as the words that follow the name of one entity, or of several: `is waiting`, `are waiting`."""
    known = (table[name] for table in (_STATES, *hooks.declared("STATES")) if name in table)
    verb, _, rest = next(known, f"is {noun(name or '').lower()}").partition(" ")
    return paragraph(verb if number == 1 else _PLURALS.get(verb, verb), rest)


def brief_id(entity: str, entity_id: str) -> str:
    """An object's id begins with its task's, so it is shown whole, to be pasted into a command."""
    return entity_id if entity == "object" and len(entity_id) > TASK_ID_LENGTH else short(entity_id)


def named(thing: Named) -> str:
    """`load (5be1c07a)`, or `node 5be1c07a` for what has no label."""
    brief = brief_id(thing.entity, thing.entity_id or "")
    return (
        f"{first_line(thing.label, 80)} ({brief})" if thing.label else f"{noun(thing.entity)} {brief}".strip()
    )


def own_label(thing: Named) -> str | None:
    """A worker's label is only `worker` and its pid."""
    return None if thing.entity == "worker" else thing.label or None


def titled(thing: Named) -> str:
    """`Task load (5be1c07a)`: the start of a sentence."""
    text = named(thing) if own_label(thing) is None else f"{noun(thing.entity)} {named(thing)}"
    return text[:1].upper() + text[1:]


def first_line(text: str | None, most: int = 300) -> str:
    line, _, rest = (text or "").strip().partition("\n")
    return f"{line[:most]}…" if rest or len(line) > most else line


def sentence(text: str | None) -> str:
    """Recorded text as a sentence of its own. A first word that may be a user's name keeps its case."""
    line = first_line(text)
    if line.partition(" ")[0] in _PLAIN_OPENINGS:
        line = line[0].upper() + line[1:]
    return line if not line or line.endswith((".", "!", "?", "…")) else f"{line}."


def paragraph(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def clock(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / SECOND).strftime("%Y-%m-%d %H:%M:%S")
