"""Two of the three merges: an entity's events into one record, and repeated warnings into counts.

The result depends on the set of events alone, never on their order or on duplicates. Clocks only
break ties between events that are equal in every other way.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from obsray.history.model import Event, Record, Repeat, Transition
from obsray.telemetry import catalogue

TASK_ENDINGS = ("task.finished", "task.failed", "task.cancelled")
TASK_PROGRESS = ("task.submitted", "task.waiting", "task.running", "task.blocked", "task.unblocked")

# One writer gives these in turn, as often as it likes, so its sequence numbers order them.
_TAKES_TURNS_WITH = {"task.unblocked": "task.blocked", "object.reconstructed": "object.lost"}
# A queue can always wait again, so it has no final event; but once cleared it needs no ending.
_AT_REST = "queue.cleared"
_LOUD = ("warning", "error")

Key = tuple[str, str | None, int | None]


@functools.cache
def ranks() -> dict[str, int]:
    order = {name: rank for rank, name in enumerate(catalogue.events())}
    return {name: order[_TAKES_TURNS_WITH.get(name, name)] for name in order}


@functools.cache
def endings() -> frozenset[str]:
    return frozenset(name for name, spec in catalogue.events().items() if spec.final)


def key_of(event: Event) -> Key:
    return event.entity, event.entity_id, (event.attempt or 0) if event.entity == "task" else None


def has_lifecycle(event: Event) -> bool:
    return event.entity_id is not None and event.entity in entities_with_states()


@functools.cache
def entities_with_states() -> frozenset[str]:
    return frozenset(spec.entity for spec in catalogue.events().values() if spec.state is not None)


def leaves_open(event: Event) -> bool:
    return event.name not in endings() and event.name != _AT_REST


def _version(event: Event) -> int | None:
    version = event.attributes.get("version")
    return version if type(version) is int else None


def in_life_order(events: Iterable[Event]) -> list[Event]:
    """Without duplicates, and with the one ending that counts last."""
    rank, final = ranks(), endings()
    unique = {event.id: event for event in events}.values()
    newest: dict[int, int] = {}
    for event in unique:
        if (version := _version(event)) is not None:
            stage = rank.get(event.name, 0)
            newest[stage] = max(version, newest.get(stage, version))

    def place(event: Event) -> tuple[Any, ...]:
        stage, ends = rank.get(event.name, 0), event.name in final
        version = _version(event) if newest else 0
        if version is None:
            version = max((v for earlier, v in newest.items() if ends or earlier <= stage), default=0)
        return ends and not event.inferred, version, ends, stage, not event.inferred, event.seq, event.id

    ordered = sorted(unique, key=place)
    return [event for event in ordered[:-1] if event.name not in final] + ordered[-1:]


def outline(event: Event) -> Event:
    """Enough to order it among its entity's other events and to cite it, in far less memory."""
    version = _version(event)
    return Event(
        event.cursor, event.id, event.time, sys.intern(event.name), sys.intern(event.severity),
        sys.intern(event.source), event.inferred, sys.intern(event.entity), event.entity_id,
        state=event.state and sys.intern(event.state), reason=event.reason and sys.intern(event.reason),
        message=event.message, attributes={} if version is None else {"version": version},
    )  # fmt: skip


def _is_warning(event: Event) -> bool:
    return event.state is None and event.severity in _LOUD


def _decides(event: Event) -> bool:
    """A remark, such as a checkpoint or a warning, leaves the entity's reason and message alone."""
    return event.state is not None or event.name.endswith(".waiting")


def _transitions(life: Sequence[Event]) -> list[Transition]:
    steps: list[Transition] = []
    for event in life:
        if event.state and not (steps and (steps[-1].state, steps[-1].reason) == (event.state, event.reason)):
            steps.append(Transition(event.state, event.time, event.reason, event.name, event.id))
    return steps


def count_repeats(events: Iterable[Event]) -> list[Repeat]:
    times: dict[tuple[str, str | None, str | None], list[int]] = {}
    for event in {event.id: event for event in events}.values():
        times.setdefault((event.name, event.reason, event.message), []).append(event.time)
    repeats = [Repeat(*same, len(seen), min(seen), max(seen)) for same, seen in times.items()]
    return sorted(repeats, key=lambda r: (r.first, r.name, r.reason or "", r.message or ""))


def merge(events: Iterable[Event]) -> Record:
    """The record of one entity, or of one attempt of a task, from at least one of its events."""
    life = in_life_order(events)
    first = life[0]
    head = next((event for event in reversed(life) if _decides(event)), life[-1])
    transitions = _transitions(life)
    record = Record(
        entity=head.entity, entity_id=head.entity_id or "",
        state=transitions[-1].state if transitions else None,
        reason=head.reason, message=head.message, inferred=head.inferred, severity=head.severity,
        caused_by=head.caused_by, event_id=head.id, last=head.name, transitions=transitions,
        started=first.time, ended=head.time if head.name in endings() else None, writer=first.writer,
        cursor=min([event.cursor for event in life]), open=bool(transitions) and leaves_open(head),
    )  # fmt: skip
    is_task = head.entity == "task"
    for event in life:
        if _is_warning(event) and not _decides(event):
            continue
        record.attributes.update(event.attributes)
        record.label = event.label or record.label
        record.job_id = event.job_id or record.job_id
        record.trace_id = event.trace_id or record.trace_id
        record.span_id = event.span_id or record.span_id
        record.attempt = record.attempt if event.attempt is None else event.attempt
        # Until a task has a worker, the node on its events is only its owner's.
        if event.worker_id or not is_task:
            record.node_id = event.node_id or record.node_id
            record.worker_id = event.worker_id or record.worker_id
    if is_task:
        record.attempt = record.attempt or 0
    elif warnings := [event for event in life if _is_warning(event)]:
        record.repeats = count_repeats(warnings)
    return record


def _merge_repeats(events: Sequence[Event]) -> Record:
    """Events of no lifecycle that say the same thing. The record is the latest, with a count."""
    (repeat,) = count_repeats(events)
    latest = max(events, key=lambda event: (event.time, event.id))
    return Record(
        entity=latest.entity, entity_id=latest.entity_id or "", label=latest.label, attempt=latest.attempt,
        reason=latest.reason, message=latest.message, inferred=latest.inferred, severity=latest.severity,
        job_id=latest.job_id, node_id=latest.node_id, worker_id=latest.worker_id, trace_id=latest.trace_id,
        span_id=latest.span_id, caused_by=latest.caused_by, event_id=latest.id, last=latest.name,
        writer=latest.writer, started=repeat.first, ended=repeat.last, attributes=latest.attributes,
        cursor=min(event.cursor for event in events), repeats=[repeat],
    )  # fmt: skip


def merge_all(events: Iterable[Event]) -> list[Record]:
    """Every record that these events make, in the order that each was first stored."""
    lives: dict[Key, list[Event]] = {}
    remarks: dict[tuple[Any, ...], list[Event]] = {}
    for event in events:
        if has_lifecycle(event):
            lives.setdefault(key_of(event), []).append(event)
        elif event.severity in _LOUD:
            same = (event.name, event.entity_id, event.label, event.reason, event.message)
            remarks.setdefault(same, []).append(event)
        else:
            remarks[(event.id,)] = [event]
    records = [*map(merge, lives.values()), *map(_merge_repeats, remarks.values())]
    return sorted(records, key=lambda record: record.cursor)
