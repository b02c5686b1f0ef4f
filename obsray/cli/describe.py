"""Events and records in a few words, for tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from obsray.base import formatting
from obsray.base.ids import short
from obsray.cli.output import as_text
from obsray.explain import timing
from obsray.history.model import Event, Record
from obsray.history.times import clock
from obsray.telemetry import catalogue

EVENT_HEADERS = ("TIME", "SEVERITY", "EVENT", "ID", "LABEL", "NODE", "DETAIL")
RECORD_HEADERS = ("STARTED", "ID", "LABEL", "STATE", "WAITED", "RAN", "NODE", "DETAIL")
_LONGEST_DETAIL = 300


def _resources(resources: Any) -> str:
    if not isinstance(resources, dict):
        return ""
    shown = {k: v for k, v in resources.items() if "memory" not in k and not k.startswith("node:") and v}
    return ", ".join(f"{name}: {v:g}" if isinstance(v, int | float) else name for name, v in shown.items())


def _facts(name: str, entity: str, attributes: dict[str, Any]) -> str:
    """What is worth saying of an event that has no message."""
    if entity == "user":
        return " ".join(f"{key}={as_text(value)}" for key, value in attributes.items())
    started, ended = attributes.get("started"), attributes.get("ended")
    if name == "task.finished" and isinstance(started, int) and isinstance(ended, int):
        return f"ran {formatting.duration(ended - started)}"
    if name == "task.blocked" and isinstance(targets := attributes.get("targets"), list):
        shown = ", ".join(short(str(target)) for target in targets[:3])
        return f"waits for {shown}{', ...' * (len(targets) > 3)}"
    if "size" in attributes and entity == "object":
        held = f" of tensors, held for {attributes['transport']}" if "transport" in attributes else ""
        return f"{attributes['size']} bytes{held}"
    if "pid" in attributes:
        return f"pid {attributes['pid']}"
    return _resources(attributes.get("resources"))


def _cause(reason: str | None, message: str | None) -> str:
    spec = catalogue.reasons().get(reason or "")
    lines = (message or "").strip().splitlines()
    words = (
        lines[0] + " ..." * (len(lines) > 1)
        if lines
        else spec.doc[0].lower() + spec.doc[1:-1]
        if spec
        else ""
    )
    words = words if len(words) <= _LONGEST_DETAIL else f"{words[:_LONGEST_DETAIL]}..."
    return f"{reason}: {words}" if reason and words else reason or words


def _detail(subject: Event | Record, name: str) -> str:
    cause = _cause(subject.reason, subject.message)
    facts = "" if cause and subject.entity != "user" else _facts(name, subject.entity, subject.attributes)
    marks = [f"retry {subject.attempt}"] if subject.attempt else []
    marks += ["will retry"] if subject.attributes.get("will_retry") is True else []
    marks += ["inferred"] if subject.inferred else []
    return " ".join(filter(None, [cause, facts, f"({', '.join(marks)})" if marks else ""]))


def _repeated(count: int, last: int) -> str:
    return f" ({count} times, until {clock(last)})" if count > 1 else ""


def runs_of(events: Iterable[Event]) -> Iterator[list[Event]]:
    """Each event by itself, except that a warning which comes again and again in a row is one run."""
    run: list[Event] = []
    for event in events:
        if run and not (
            event.state is None and event.severity in ("warning", "error") and _same(run[0], event)
        ):
            yield run
            run = []
        run.append(event)
    if run:
        yield run


def _same(one: Event, other: Event) -> bool:
    return (one.name, one.entity_id, _detail(one, one.name)) == (
        other.name,
        other.entity_id,
        _detail(other, other.name),
    )


def event_row(run: list[Event], with_date: bool) -> list[str]:
    event = run[0]
    detail = _detail(event, event.name) + _repeated(len(run), run[-1].time)
    return [
        clock(event.time, with_date), event.severity, event.name, short(event.entity_id or ""),
        event.label or "", short(event.node_id or ""), detail,
    ]  # fmt: skip


def record_row(record: Record, now: int, with_date: bool) -> list[str]:
    detail = _detail(record, "" if record.last == "task.finished" else record.last)  # RAN has its time.
    if record.state is None and record.repeats:
        detail += _repeated(record.repeats[0].count, record.repeats[0].last)
    elif warnings := sum(repeat.count for repeat in record.repeats):
        detail += f" ({warnings} warning{'s' * (warnings != 1)})"
    times = timing.waited_and_ran(record, now) if record.state else (None, None)
    waited, ran = ("" if time is None else formatting.duration(time) for time in times)
    return [
        clock(record.started, with_date), short(record.entity_id or ""), record.label or "",
        record.state or record.last, waited, ran, short(record.node_id or ""), detail.strip(),
    ]  # fmt: skip


def needs_date(times: Iterable[int], now: int) -> bool:
    today = clock(now, True)[:10]
    return any(clock(time, True)[:10] != today for time in times)
