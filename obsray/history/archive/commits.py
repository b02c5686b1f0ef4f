"""What the archive holds of one cluster, as of one commit.

Format 1, in the archive:

    <cluster id>/commits/<number>.json    `Commit`. The highest number counts, and the others mean nothing
    <cluster id>/<table>/*.parquet        as in a history's folder, with pieces in place of its open segments
    <cluster id>/index/*.ids

Invariants:

- A commit is written after the files that it names, and only if its number is free. It has taken effect only if
  no higher number exists afterwards, since an old number is free again once it has been deleted.
- `epoch` never falls, and a head writes nothing over a higher one. A new head raises it before it uses a commit.
- A file's name holds the epoch of the head that made it, so no head overwrites another's file.
- A head deletes only files that it knew of before a commit of its own took effect without them.
"""

import re

import msgspec

from obsray.base.layout import ClusterInfo
from obsray.history.archive.objects import ArchiveAway, Objects
from obsray.history.model import HistoryError
from obsray.history.store import manifest as manifests
from obsray.history.store.manifest import TABLES, Manifest

FORMAT = 1
HEARTBEAT = 30.0
"""A running cluster commits at least this often."""
_KEPT = 3
"""Commits. A reader that has just listed them can then still fetch the newest."""
_READ_ATTEMPTS = 10
_STEM = r"\d{12,}(-[\w-]+)?"
_DATA = re.compile(rf"({'|'.join(TABLES)})/{_STEM}\.parquet|index/{_STEM}\.ids")


class Commit(msgspec.Struct):
    number: int
    epoch: int
    """Of the head that may write the next one."""
    written: int
    cluster: ClusterInfo
    manifest: Manifest
    format: int = FORMAT

    @property
    def bytes(self) -> int:
        return sum(table.bytes for table in self.manifest.tables.values())


class _Version(msgspec.Struct):
    format: int


class _Versions(_Version):
    manifest: _Version | None = None


def is_data(name: str) -> bool:
    """Whether obsray could have given a file of a cluster this name."""
    return _DATA.fullmatch(name) is not None


def data_files(objects: Objects, cluster_id: str) -> set[str]:
    """Those that are there now, by their names within the cluster."""
    return set(filter(is_data, (key.partition("/")[2] for key in objects.names(cluster_id))))


def names(objects: Objects, cluster_id: str) -> list[str]:
    return [name for name in objects.names(f"{cluster_id}/commits") if re.search(r"/\d{12}\.json$", name)]


def latest(objects: Objects, cluster_id: str, known: Commit | None = None) -> Commit | None:
    """It is fetched only if it is not the `known` one."""
    for _ in range(_READ_ATTEMPTS):
        if not (found := names(objects, cluster_id)):
            return None
        if known and found[-1] == _name(cluster_id, known.number):
            return known
        try:
            return decode(objects.get(found[-1]), f"{objects.location.root}/{found[-1]}")
        except FileNotFoundError:
            continue
    raise ArchiveAway(f"the archive {objects.location} lists {found[-1]}, but does not have it")


def decode(data: bytes, where: str) -> Commit:
    try:
        found = msgspec.json.decode(data, type=_Versions)
        if found.format != FORMAT or (found.manifest and found.manifest.format > manifests.FORMAT):
            raise HistoryError(
                f"{where} has a newer format than this obsray's. Use the version that wrote it."
            )
        commit = msgspec.json.decode(data, type=Commit)
    except msgspec.DecodeError as error:
        raise HistoryError(f"{where} is damaged ({error}). The Parquet files can still be opened.") from None
    if not all(map(is_data, commit.manifest.files())) or commit.manifest.tables.keys() != set(TABLES):
        raise HistoryError(f"{where} is damaged: it names files that are no part of a history.")
    return commit


def write(objects: Objects, commit: Commit, probe: bool) -> bool:
    """False if another has written first. With `probe`, also check that the store can refuse a write."""
    cluster_id, data = commit.cluster.cluster_id, msgspec.json.encode(commit)
    name = _name(cluster_id, commit.number)
    if not objects.create(name, data):
        return False
    if probe and objects.create(name, data):
        raise ArchiveAway(
            f"the archive {objects.location} ignores conditional writes, so two heads could overwrite each other"
        )
    found = names(objects, cluster_id)
    if found[-1:] != [name]:
        if len(found) > _KEPT and found[0] == name:
            objects.delete([name])
        return False
    objects.delete(found[:-_KEPT])
    return True


def _name(cluster_id: str, number: int) -> str:
    return f"{cluster_id}/commits/{number:012d}.json"
