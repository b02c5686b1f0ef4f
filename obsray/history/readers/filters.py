"""The filters of `obsray events`, `obsray logs` and their Python forms, as selections of stored rows."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import msgspec
import pyarrow.compute as pc

from obsray.history import merge
from obsray.history.model import HistoryError, QueryError, events_of
from obsray.history.store.selection import Selection, Test, one_of, starts_with, strings
from obsray.history.store.snapshot import Snapshot, in_cursor_order
from obsray.history.times import Time, parse_time
from obsray.telemetry import catalogue

_ALIASES = {"for": "for_id", "for_": "for_id", "job_id": "job", "node_id": "node", "worker_id": "worker"}
_LOG_SUBJECTS = ("task_id", "actor_id", "worker_id", "job_id", "node_id")
_MOST_CANDIDATES = 1000


class Window(msgspec.Struct, kw_only=True):
    severity: str | None = None
    """At least this."""
    since: Time | None = None
    """Includes that time."""
    until: Time | None = None
    """Does not."""
    after: int | None = None
    before: int | None = None
    limit: int | None = None
    """The last so many; with `after`, the first."""
    job: str | None = None
    node: str | None = None
    worker: str | None = None
    for_id: Any = None
    """An id or a unique prefix of one, an object of the API that has one, an actor's name or a submission id."""


class Filters(Window, kw_only=True):
    entity: str | None = None
    name: str | Sequence[str] | None = None
    """A glob, or several."""
    entity_id: str | Collection[str] | None = None
    """Whole ids. Unlike `for_id`, this does not add a task's queue."""
    label: str | Collection[str] | None = None
    reason: str | Collection[str] | None = None


class LogFilters(Window, kw_only=True):
    stream: str | None = None
    contains: str | None = None


W = TypeVar("W", bound=Window)


def parse(kind: type[W], given: dict[str, Any]) -> W:
    """Checks what was asked, and fixes relative times at this moment."""
    given = {_ALIASES.get(key, key): value for key, value in given.items()}
    if unknown := given.keys() - set(kind.__struct_fields__):
        raise QueryError(f"there is no filter {min(unknown)!r}. Use {', '.join(kind.__struct_fields__)}.")
    filters = kind(**given)
    for name in ("after", "before", "limit"):
        value = getattr(filters, name)
        if value is not None and (type(value) is not int or value < 0):
            raise QueryError(f"{name} must be a whole number, 0 or more, not {value!r}")
    if filters.severity is not None:
        filters.severity = choose("severity", filters.severity.lower(), catalogue.SEVERITIES)
    if isinstance(filters, Filters) and filters.entity is not None:
        filters.entity = entity_named(filters.entity)
    filters.since = None if filters.since is None else parse_time(filters.since)
    filters.until = None if filters.until is None else parse_time(filters.until)
    filters.for_id = None if filters.for_id is None else id_of(filters.for_id)
    return filters


def choose(what: str, word: str, choices: Collection[str]) -> str:
    if word not in choices:
        raise QueryError(f"there is no {what} {word!r}. {remedy(word, choices)}")
    return word


def remedy(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1)
    return f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(choices)}."


def entity_named(word: str) -> str:
    entities = sorted({spec.entity for spec in catalogue.events().values()} | {"user"})
    word = word.lower().replace("-", "_")
    return choose("entity", {plural(entity): entity for entity in entities}.get(word, word), entities)


def plural(entity: str) -> str:
    return f"{entity[:-1]}ies" if entity.endswith("y") else f"{entity}s"


def id_of(subject: Any) -> str:
    """The id of an actor's handle, of the task that makes a ref, or of anything that is one."""
    if not isinstance(subject, str):
        if hasattr(subject, "_actor_id"):
            subject = subject._actor_id
        elif callable(getattr(subject, "task_id", None)):
            subject = subject.task_id()
        subject = subject.hex() if callable(getattr(subject, "hex", None)) else None
    if not isinstance(subject, str) or not subject.strip():
        raise QueryError("give an id, an ObjectRef or an actor's handle")
    return subject.strip()


def spellings(prefix: str) -> set[str]:
    prefix = prefix.encode(errors="replace").decode()
    return {prefix, prefix.lower()}


def ids_starting(snapshot: Snapshot, prefix: str) -> list[str]:
    """The ids that a prefix could mean. A task's id starts its objects', which then do not count."""
    found: set[str] = set()
    for rows in snapshot.scan("events", Selection(prefixes=spellings(prefix)), ["entity_id"], reverse=True):
        found.update(pc.unique(rows["entity_id"])[:_MOST_CANDIDATES].to_pylist())
        if len(found) >= _MOST_CANDIDATES:
            break
    shortest: list[str] = []
    for entity_id in sorted(found):
        if not (shortest and entity_id.startswith(shortest[-1])):
            shortest.append(entity_id)
    return [entity_id for entity_id in shortest if entity_id in spellings(prefix)] or shortest


def unique(prefix: str, candidates: Collection[str]) -> str | None:
    if len(candidates) > 1:
        shown = ", ".join(found[: len(prefix) + 8] for found in sorted(candidates)[:4])
        raise QueryError(
            f"{prefix!r} starts several ids ({shown}{', ...' * (len(candidates) > 4)}). Give more of it."
        )
    return next(iter(candidates), None)


def check_cursor(snapshot: Snapshot, table: str, after: int | None) -> None:
    if after is not None and after < (expired := snapshot.expired(table)):
        raise HistoryError(
            f"cursor {after} has expired: {table} up to {expired} were removed by the history's limits. "
            f"Go on from {expired}, or leave the cursor out."
        )
    if after is not None and after > snapshot.last(table):
        raise QueryError(
            f"cursor {after} is past this cluster's last, {snapshot.last(table)}. Is it another's?"
        )


def _common_tests(snapshot: Snapshot, filters: Window) -> list[Test]:
    tests = []
    if filters.severity not in (None, "debug"):
        order: Sequence[str] = catalogue.SEVERITIES
        tests.append(one_of("severity", order[order.index(filters.severity or "") :]))
    for entity, prefix in (("job", filters.job), ("node", filters.node), ("worker", filters.worker)):
        if prefix is not None:
            prefix = id_of(prefix)
            names = [name for name in snapshot.names if name.startswith(f"{entity}.")]
            known = snapshot.collect("events", Selection(names, prefixes=spellings(prefix)), ["entity_id"])
            if prefix not in (candidates := set(known["entity_id"].to_pylist())):
                unique(prefix, candidates)
            submitted = _submitted(snapshot, prefix) if entity == "job" and prefix not in candidates else []
            tests.append(starts_with([f"{entity}_id"], submitted or spellings(prefix)))
    return tests


def _bounds(filters: Window) -> dict[str, Any]:
    return {"after": filters.after, "before": filters.before, "since": filters.since, "until": filters.until}


def ids_meant(snapshot: Snapshot, name: str) -> list[str]:
    """What `--for` means: the latest actor with this name, a submitted job with its drivers, or one id.

    A short name such as `db` is a name before it is the start of an id, but an id as commands print it is not.
    """
    if re.fullmatch("[0-9a-fA-F]{8,}", name) and (entity_id := unique(name, ids_starting(snapshot, name))):
        return [entity_id]
    (name,) = _several(name)
    if jobs := _submitted(snapshot, name):
        return jobs
    labelled = snapshot.collect("events", Selection(["actor.pending"], tests=[one_of("label", [name])]))
    if named := [
        each for each in events_of(in_cursor_order(labelled)) if each.attributes.get("name") == name
    ]:
        return [named[-1].entity_id or ""]
    return list(filter(None, [unique(name, ids_starting(snapshot, name))]))


def _submitted(snapshot: Snapshot, submission_id: str) -> list[str]:
    """A submitted job and its drivers. The id can be used again after its job is deleted, so this is the latest."""
    jobs = events_of(snapshot.collect("events", Selection(["job.pending", "job.running"])))
    own = sorted(
        (job for job in jobs if job.attributes.get("submission_id") == submission_id),
        key=lambda job: job.time,
    )
    submissions = [job for job in own if job.attributes.get("type") == "submission"] or own
    since = next((job.time for job in submissions if job.entity_id == submissions[-1].entity_id), 0)
    return list(dict.fromkeys(job.entity_id or "" for job in own if job.time >= since))


def _with_queue(snapshot: Snapshot, name: str) -> list[str]:
    meant = ids_meant(snapshot, name)
    naming_it = Selection(names=merge.TASK_PROGRESS[:2], ids=strings(meant))
    queues = {event.attributes.get("queue") for event in events_of(snapshot.collect("events", naming_it))}
    return [*meant, *(queue for queue in queues if isinstance(queue, str))]


def _several(value: str | Collection[str]) -> list[str]:
    """A command's argument can hold bytes that are not text, which Arrow refuses."""
    return [text.encode(errors="replace").decode() for text in ([value] if isinstance(value, str) else value)]


def select_events(snapshot: Snapshot, filters: Filters) -> Selection:
    check_cursor(snapshot, "events", filters.after)
    names = set(snapshot.names)
    if filters.entity is not None:
        names = {name for name in names if name.partition(".")[0] == filters.entity}
    if filters.name is not None:
        globs = _several(filters.name)
        names = {name for name in names if any(fnmatch.fnmatchcase(name, glob) for glob in globs)}
    tests, ids = _common_tests(snapshot, filters), None
    if filters.entity_id is not None:
        ids = set(_several(filters.entity_id))
    if filters.for_id is not None:
        related = set(_with_queue(snapshot, filters.for_id))
        ids = related if ids is None else ids & related
    if filters.label is not None:
        tests.append(one_of("label", _several(filters.label)))
    if filters.reason is not None:
        tests.append(one_of("reason", [reason.upper() for reason in _several(filters.reason)]))
    return Selection(names, None if ids is None else strings(ids), tests=tests, **_bounds(filters))


def select_logs(snapshot: Snapshot, filters: LogFilters) -> Selection:
    check_cursor(snapshot, "logs", filters.after)
    tests = _common_tests(snapshot, filters)
    if filters.for_id is not None:
        tests.append(
            starts_with(_LOG_SUBJECTS, ids_meant(snapshot, filters.for_id) or spellings(filters.for_id))
        )
    if filters.stream is not None:
        tests.append(one_of("stream", _several(filters.stream)))
    if filters.contains is not None:
        (text,) = _several(filters.contains)
        tests.append(Test(["body"], lambda rows: pc.match_substring(rows["body"], text)))
    return Selection(tests=tests, **_bounds(filters))
