"""Which cluster's history is meant, and where it is."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from obsray.base import current, hosts, layout
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.history import clusters, liveness
from obsray.history.archive import reading
from obsray.history.clusters import Kept
from obsray.history.model import HistoryError, QueryError

if TYPE_CHECKING:
    from obsray.history.readers.remote import RemoteStore


class _NotHere(HistoryError):
    """The home has no such cluster."""


def find(cluster: str | os.PathLike[str] | None) -> Kept:
    """Like `find_folder`, and then in the archive."""
    try:
        folder = find_folder(cluster)
    except _NotHere as error:
        if (objects := reading.configured()) is None:
            raise
        wanted = os.fspath(cluster or "").lower()
        names = [name for name in objects.folders() if name.startswith(wanted)]
        damaged: dict[str, HistoryError] = {}
        found = reading.several(objects, names, damaged.__setitem__)
        _check_unique(wanted, [*(each.name for each in found), *damaged] if wanted else [])
        if damaged and not found:
            raise damaged[min(damaged)] from None
        if not found:
            raise HistoryError(f"{error} The archive {objects.location} has none either.") from None
        return found[-1]
    return clusters.fullest(folder) if folder.history.parent == layout.home() else folder


def _check_unique(wanted: str, names: list[str]) -> None:
    if len(names) > 1:
        shown = ", ".join(names[:5])
        raise QueryError(f"{wanted!r} starts the ids of {len(names)} clusters ({shown}). Give more of it.")


def find_folder(cluster: str | os.PathLike[str] | None) -> ClusterFolder:
    """By id, by a unique prefix of one, or by path; the newest if none is given."""
    wanted = "" if cluster is None else os.fspath(cluster)
    if isinstance(cluster, os.PathLike) or os.sep in wanted or wanted in (".", ".."):
        return _folder_at(Path(wanted).expanduser())
    folders = layout.clusters()
    if not wanted:
        if not folders:
            raise _NotHere(
                f"there is no history in {layout.home()} yet. Run `obsray demo`, or set OBSRAY_HOME."
            )
        return folders[-1]
    matches = [folder for folder in folders if folder.history.name == wanted] or [
        folder
        for folder in folders
        if any(name.lower().startswith(wanted.lower()) for name in _names(folder))
    ]
    _check_unique(wanted, [folder.name for folder in matches])
    if matches:
        return matches[0]
    if os.path.isdir(wanted):
        return _folder_at(Path(wanted))
    raise _NotHere(f"no cluster in {layout.home()} has the id {wanted!r}. `obsray list clusters` shows them.")


def _names(folder: ClusterFolder) -> list[str]:
    info = folder.info()
    return [folder.history.name, *([info.cluster_id] if info else [])]


def _folder_at(path: Path) -> ClusterFolder:
    folder = ClusterFolder(path.resolve())
    if folder.info() is None:
        raise HistoryError(f"{path} is not a cluster's history: it has no readable cluster.json.")
    return folder


def reach(folder: ClusterFolder, head: HeadInfo, token: str) -> "ClusterFolder | RemoteStore":
    """The folder if this is the head's machine; otherwise its aggregator."""
    node = layout.read_json(folder.node(head.node_id) / "node.json", layout.NodeInfo)
    elsewhere = node is not None and node.host is not None and node.host.boot != hosts.here().boot
    was_replaced = (own := folder.head()) is not None and own.epoch < head.epoch
    if folder.info() is not None and not elsewhere and not was_replaced:
        return folder
    from obsray.history.readers.remote import connect

    return connect(head, token)


def place_of(cluster: str | os.PathLike[str] | None) -> "Kept | RemoteStore":
    session = current.session if cluster is None else None
    if session is not None and session.remote_address:
        from obsray.history.readers.remote import ThroughGateway

        session.deliver_records()
        return ThroughGateway(session.head, session.token, session.remote_address)
    return find(cluster) if session is None else reach(session.folder, session.head, session.token)


def catch_up(place: "Kept | RemoteStore", timeout: float) -> bool | None:
    """Whether all that was written so far is stored; `None` if the cluster has ended."""
    return liveness.catch_up(place, timeout) if isinstance(place, ClusterFolder) else place.catch_up(timeout)
