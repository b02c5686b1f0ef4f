"""The clusters of the home and the archive, running or ended, to switch between."""

from obsray.base.layout import ClusterFolder
from obsray.explain import wording
from obsray.explain.pages.blocks import Block, Duration, Href, Size, State, Table, Text, Time
from obsray.explain.pages.page import Page, View, url
from obsray.history import clusters
from obsray.history.clusters import Kept
from obsray.history.model import HistoryError
from obsray.history.store.files import Folder
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot


def _scripts(place: Kept) -> str:
    """What a user knows a cluster by. They are read as stored, so a cluster that was lost is not recovered for this."""
    if not isinstance(place, ClusterFolder):
        return ""  # That would fetch files of every cluster in the archive.
    try:
        jobs = Snapshot.load(Folder(place.history)).collect("events", Selection(["job.running"]), ["label"])
    except (HistoryError, OSError):
        return ""
    return wording.listing(dict.fromkeys(filter(None, jobs["label"].to_pylist()[::-1])), 4)


def listing(view: View) -> list[Block]:
    rows, notes = [], list[str]()
    places = view.site.clusters(when_away=notes.append) if view.site else []
    for folder, each in (
        (place, record) for place in reversed(places) for record in clusters.records([place])
    ):
        is_shown = each.entity_id == view.history.cluster_id
        rows.append(
            [
                Href(each.entity_id, url(f"/cluster/{folder.name}/"), is_shown), State(each.state),
                State(each.reason, "plain"), _scripts(folder), Time(each.started),
                Duration(each.ended and each.ended - each.started),
                each.attributes.get("events"), Size(each.attributes["bytes"]), each.message or "shown now" * is_shown,
            ]
        )  # fmt: skip
    return [
        *(Text("", note) for note in notes),
        Table(
            "",
            ["Cluster", "State", "Reason", "Scripts", "Started", "Lived", "Events", "Size", "Message"],
            rows,
        ),
    ]


PAGES = [Page("/clusters", "Clusters", listing, place=-1, refreshes=False)]
