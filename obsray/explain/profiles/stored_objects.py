"""Stored objects by the line that made them, and who holds them."""

import collections

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.base import ids
from obsray.explain.evidence import Evidence
from obsray.history.model import Event, events_of

_COMING, _GOING = ["object.created"], ["object.freed", "object.lost"]
_MAPPED, _UNMAPPED = "object.mapped", "object.unmapped"

_Identity = tuple[str, str, str | None]


class Holder(msgspec.Struct):
    entity: str
    """driver, actor, task or worker."""
    entity_id: str
    """For a driver, its job's."""
    label: str | None
    objects: int = 0
    bytes: int = 0
    owner: bool = False
    """It created the references. An owner also keeps an object for as long as anyone else holds it."""


class CallSite(msgspec.Struct):
    """One row of `obsray memory`."""

    call_site: str | None
    objects: int = 0
    bytes: int = 0
    holders: list[Holder] = []
    """Those that hold the most come first, and borrowers before the owner."""
    oldest: int = 0
    """When the oldest of them was stored."""


class _Size(msgspec.Struct, gc=False):
    size: int = 0


def call_sites(evidence: Evidence) -> list[CallSite]:
    """The objects that are stored at the evidence's moment, the largest group first."""
    stored, borrowers, viewers = _stored(evidence), _borrowers(evidence), _viewers(evidence)
    held = [(event, event.attributes.get("owner"), borrowers[event.entity_id]) for event in stored]
    if freed := viewers.keys() - {event.entity_id for event in stored}:
        made = {each.entity_id: each for each in evidence.history.events(name=_COMING, entity_id=list(freed))}
        held += [(event, None, viewers[object_id]) for object_id, event in made.items() if object_id]
    who = _identify({each for _, owner, others in held for each in (owner, *others) if each}, evidence)
    began = {
        task.entity_id: max(step.time for step in task.transitions if step.state == "RUNNING")
        for task in (evidence.running() if who else [])
    }
    sites: dict[str | None, CallSite] = {}
    holders: dict[tuple[str | None, _Identity], Holder] = {}
    for event, owner, others in held:
        name, size = event.attributes.get("call_site"), event.attributes.get("size") or 0
        site = sites.setdefault(name, CallSite(name, oldest=event.time))
        site.objects, site.bytes, site.oldest = (
            site.objects + 1,
            site.bytes + size,
            min(site.oldest, event.time),
        )
        for process in filter(None, {owner, *others}):
            identity = who[process]
            if process == owner and began.get(identity[1], 0) > event.time:
                identity = _worker(process)  # An earlier task of that worker made it.
            if (holder := holders.get((name, identity))) is None:
                site.holders.append(holder := holders.setdefault((name, identity), Holder(*identity)))
            holder.objects, holder.bytes = holder.objects + 1, holder.bytes + size
            holder.owner |= process == owner
    for site in sites.values():
        site.holders.sort(key=lambda holder: (-holder.bytes, holder.owner))
    return sorted(sites.values(), key=lambda site: -site.bytes)


def moment(evidence: Evidence, at: int | None) -> Evidence:
    """An ended cluster has freed everything, so by default it is shown at its fullest."""
    at = at if at is not None or evidence.live else fullest(evidence)
    return evidence if at is None else evidence.at(at)


def fullest(evidence: Evidence) -> int | None:
    """The last moment at which the stores together held the most. `None` if they never held anything."""
    rows = _changes(evidence, ["time", "name", "entity_id", "attributes"], _MAPPED, _UNMAPPED)
    coming = (*_COMING, _MAPPED)
    sizes: dict[str, int] = {}
    total, most, moment, decode = 0, 0, None, msgspec.json.Decoder(_Size).decode
    for time, name, object_id, attributes in zip(
        *(column.to_pylist() for column in rows.columns), strict=True
    ):
        if name not in coming and total == most > 0 and object_id in sizes:
            moment = time - 1
        total -= sizes.pop(object_id, 0)
        if name in coming:
            sizes[object_id] = decode(attributes or "{}").size
            if (total := total + sizes[object_id]) >= most:
                most, moment = total, evidence.now
    return moment


def _changes(evidence: Evidence, columns: list[str] | None, *more: str) -> pa.Table:
    until = None if evidence.as_of is None else evidence.as_of + 1
    return evidence.history.event_table(columns, name=[*_COMING, *_GOING, *more], until=until).sort_by("time")


def _stored(evidence: Evidence) -> list[Event]:
    """The `object.created` of each object that nothing has removed since, oldest first."""
    rows = _changes(evidence, None)
    rows = rows.append_column("row", pa.arange(0, len(rows)))
    last = rows.group_by("entity_id", use_threads=False).aggregate([("row", "max")])["row_max"]
    rows = rows.take(last).sort_by("row").drop_columns("row")
    return events_of(rows.filter(pc.is_in(rows["name"], pa.array(_COMING))))


def _borrowers(evidence: Evidence) -> dict[str | None, set[str]]:
    found = collections.defaultdict[str | None, set[str]](set)
    until = None if evidence.as_of is None else evidence.as_of + 1
    for event in evidence.history.events(name=["object.borrowed", "object.returned"], until=until):
        change = set.add if event.name == "object.borrowed" else set.discard
        change(found[event.entity_id], event.attributes["borrower"])
    return found


def _viewers(evidence: Evidence) -> dict[str, set[str]]:
    """Of each object that has been freed, and that a view keeps in the store of a live node."""
    until = None if evidence.as_of is None else evidence.as_of + 1
    changes = evidence.history.events(name=[_MAPPED, _UNMAPPED], until=until)
    latest = {(event.entity_id, event.node_id): event for event in changes}
    dead = (
        {node.entity_id for node in evidence.records("node", states=["DEAD"], limit=None)} if latest else ()
    )
    found: dict[str, set[str]] = {}
    for (object_id, node_id), event in latest.items():
        if object_id and event.name == _MAPPED and node_id not in dead:
            found.setdefault(object_id, set()).update(event.attributes["viewers"])
    return found


def _worker(worker_id: str) -> _Identity:
    return "worker", worker_id, f"worker {ids.short(worker_id)}"


def _identify(processes: set[str], evidence: Evidence) -> dict[str, _Identity]:
    found = {each: _worker(each) for each in processes}
    for entity, records in (
        ("task", evidence.running() if processes else []),
        ("actor", evidence.records("actor", limit=None)),
        ("driver", evidence.records("job", limit=None)),
    ):
        found |= {each.worker_id: (entity, each.entity_id, each.label) for each in records if each.worker_id}
    return found
