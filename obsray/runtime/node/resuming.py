"""`start --head --resume`: which cluster of this home to carry on, and what its head was started with."""

import contextlib
import os
import sqlite3
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from obsray.base import addresses, hosts, layout, settings, system
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.runtime.gcs import storage, tenure
from obsray.runtime.gcs.database import Sqlite
from obsray.runtime.gcs.succession import Cause, Succession
from obsray.runtime.node.options import NodeOptions, NodeStartError
from obsray.wire import tls

_LEAVING_SECONDS = 30.0


class Resumed(NamedTuple):
    options: NodeOptions
    token: str
    previous: HeadInfo
    succession: Succession


def find(options: NodeOptions) -> Resumed:
    folder = _choose(options.resume or "")
    name, previous, token = folder.history.name, folder.head(), folder.token()
    if previous is None or not token:
        raise NodeStartError(
            f"cluster {name} cannot be resumed: {folder.private} has lost head.json or token"
        )
    if previous.shared:
        raise NodeStartError(
            f"cluster {name} keeps its state in PostgreSQL. To carry it on, give --state with its URL"
        )
    if settings.TOKEN.get() not in ("", token):
        raise NodeStartError(
            f"OBSRAY_TOKEN is not the token of cluster {name}. Unset it to resume that cluster"
        )
    _wait_for_the_last_head(folder, previous)
    if _has_ended(folder):
        raise NodeStartError(
            f"cluster {name} was shut down, so there is nothing to resume. `obsray start --head` begins a new one"
        )
    if why := previous.tls_mismatch(tls.files() is not None):
        raise NodeStartError(why)
    hosts.hold_for_life(folder.private / "resumed")
    return Resumed(_as_before(options, folder, previous), token, previous, _succession(folder, previous))


def _choose(wanted: str) -> ClusterFolder:
    """The newest that `obsray start` began. Scripts may have run clusters of their own since."""
    headed = [
        folder
        for folder in layout.clusters()
        if folder.history.name.startswith(wanted)
        and (head := folder.head())
        and (head.shared or (folder.private / "gcs.sqlite").exists())
    ]
    if wanted and len(headed) > 1:
        raise NodeStartError(f"{wanted!r} starts the ids of {len(headed)} clusters. Give more of it")
    if not headed:
        raise NodeStartError(
            f"there is nothing to resume: {layout.home()} has the state of no cluster{wanted and f' {wanted}'}. "
            "Check OBSRAY_HOME, or leave out --resume to begin a new cluster"
        )
    return next((folder for folder in reversed(headed) if _was_started_by_command(folder)), headed[-1])


def _was_started_by_command(folder: ClusterFolder) -> bool:
    head = folder.head()
    node = head and folder.node_info(head.node_id)
    return bool((head and head.resumable) or (node and node.detached))


def _wait_for_the_last_head(folder: ClusterFolder, head: HeadInfo) -> None:
    """Daemons take a moment to end after their supervisor, and hold the ports until then."""
    if hosts.is_held(folder.private / "resumed") or any(
        n.node_id == head.node_id for n in folder.live_nodes()
    ):
        raise NodeStartError(
            f"cluster {head.cluster_id} is still running at {head.address}, so it cannot be resumed"
        )
    node = folder.node_info(head.node_id)
    if node is None or node.host not in (None, hosts.here()):
        return
    output = folder.node(head.node_id)
    deadline = time.monotonic() + _LEAVING_SECONDS
    while left := [each for each in node.processes if _writes_into(each.pid, output)]:
        if time.monotonic() > deadline:
            system.kill_all(each.pid for each in left)
        if time.monotonic() > deadline + _LEAVING_SECONDS:
            raise NodeStartError(f"the last head's {left[0].role} (pid {left[0].pid}) does not end")
        time.sleep(0.05)


def _writes_into(pid: int, node_folder: Path) -> bool:
    """Its standard error tells a node's daemon from a later process with the same id."""
    return Path(os.path.realpath(system.path_of_descriptor(2, pid))).parent == node_folder.resolve()


def _has_ended(folder: ClusterFolder) -> bool:
    path = folder.private / "gcs.sqlite"
    try:
        with contextlib.closing(Sqlite(path, synced=True)) as database:
            return tenure.has_ended(partial(storage.load, database))
    except (sqlite3.Error, RuntimeError, msgspec.DecodeError) as error:
        raise NodeStartError(f"cannot resume from {path}: {error}") from None


def _as_before(given: NodeOptions, folder: ClusterFolder, head: HeadInfo) -> NodeOptions:
    """Nodes that wait know only the earlier address, so its port must be had."""
    host, port = addresses.host_and_port(head.address) or (given.host, 0)
    earlier = layout.read_json(folder.private / "options.json", NodeOptions) or NodeOptions(host=host)
    unset = NodeOptions()
    chosen = {
        name: getattr(given, name)
        for name in given.__struct_fields__
        if getattr(given, name) != getattr(unset, name)
    }
    web = addresses.host_and_port(head.metrics_url or "")
    before = {"port": port, "default_dashboard_port": web[1] if web else given.default_dashboard_port}
    return msgspec.structs.replace(earlier, **{**before, **chosen})


def _succession(folder: ClusterFolder, head: HeadInfo) -> Succession:
    node, since = folder.node_info(head.node_id), time.time_ns()
    with contextlib.suppress(OSError):
        since = (folder.node(head.node_id) / "alive").stat().st_mtime_ns
    cause: Cause = "HEAD_DIED"
    if not (folder.node(head.node_id) / "node.json").exists():
        cause = "HANDED_OVER"  # Its supervisor had the time to delete that.
    elif node is None or (node.host is not None and node.host.boot != hosts.here().boot):
        cause = "REBOOTED"  # Only a loss of power leaves the file unreadable.
    return Succession(head.epoch + 1, cause, since, head, folder.nodes_that_died_here())
