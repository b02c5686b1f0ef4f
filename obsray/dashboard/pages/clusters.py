"""The clusters of the home, running or ended, to switch between."""

from pathlib import Path

from obsray.explain import wording
from obsray.explain.pages.blocks import Block, Duration, Href, Size, State, Table, Time
from obsray.explain.pages.page import Page, View, url
from obsray.history import clusters
from obsray.history.model import HistoryError
from obsray.history.store.files import Folder
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot


def _scripts(folder: Path) -> str:
    """What a user knows a cluster by. They are read as stored, so a cluster that was lost is not recovered for this."""
    try:
        jobs = Snapshot.load(Folder(folder)).collect("events", Selection(["job.running"]), ["label"])
    except (HistoryError, OSError):
        return ""
    return wording.listing(dict.fromkeys(filter(None, jobs["label"].to_pylist()[::-1])), 4)


def listing(view: View) -> list[Block]:
    rows = []
    for each in clusters.records(reversed(view.site.clusters() if view.site else [])):
        folder = Path(each.attributes["folder"])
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
        Table(
            "",
            ["Cluster", "State", "Reason", "Scripts", "Started", "Lived", "Events", "Size", "Message"],
            rows,
        )
    ]


PAGES = [Page("/clusters", "Clusters", listing, place=-1, refreshes=False)]
