"""Stored objects by the line that made them, and who holds them."""

import collections

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.base import ids
from obsray.explain.evidence import Evidence
from obsray.history.model import Event, events_of

_COMING, _GOING = ["object.created"], ["object.freed", "object.lost"]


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
    stored, borrowers = _stored(evidence), _borrowers(evidence)
    processes = {
        each for event in stored for each in (event.attributes.get("owner"), *borrowers[event.entity_id])
    }
    who = _identify(set(filter(None, processes)), evidence)
    sites: dict[str | None, CallSite] = {}
    holders: dict[tuple[str | None, str], Holder] = {}
    for event in stored:
        name, size, owner = (event.attributes.get(key) for key in ("call_site", "size", "owner"))
        site = sites.setdefault(name, CallSite(name, oldest=event.time))
        site.objects, site.bytes = site.objects + 1, site.bytes + (size or 0)
        for process in filter(None, {owner, *borrowers[event.entity_id]}):
            if (holder := holders.get((name, process))) is None:
                site.holders.append(holder := holders.setdefault((name, process), Holder(*who[process])))
            holder.objects, holder.bytes = holder.objects + 1, holder.bytes + (size or 0)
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
    rows = _changes(evidence, ["time", "name", "entity_id", "attributes"])
    sizes: dict[str, int] = {}
    total, most, moment, decode = 0, 0, None, msgspec.json.Decoder(_Size).decode
    for time, name, object_id, attributes in zip(
        *(column.to_pylist() for column in rows.columns), strict=True
    ):
        if name not in _COMING and total == most > 0 and object_id in sizes:
            moment = time - 1
        total -= sizes.pop(object_id, 0)
        if name in _COMING:
            sizes[object_id] = decode(attributes or "{}").size
            if (total := total + sizes[object_id]) >= most:
                most, moment = total, evidence.now
    return moment


def _changes(evidence: Evidence, columns: list[str] | None) -> pa.Table:
    until = None if evidence.as_of is None else evidence.as_of + 1
    return evidence.history.event_table(columns, name=[*_COMING, *_GOING], until=until).sort_by("time")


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


def _identify(processes: set[str], evidence: Evidence) -> dict[str, tuple[str, str, str | None]]:
    found: dict[str, tuple[str, str, str | None]] = {
        each: ("worker", each, f"worker {ids.short(each)}") for each in processes
    }
    for entity, records in (
        ("task", evidence.running() if processes else []),
        ("actor", evidence.records("actor", limit=None)),
        ("driver", evidence.records("job", limit=None)),
    ):
        found |= {each.worker_id: (entity, each.entity_id, each.label) for each in records if each.worker_id}
    return found
