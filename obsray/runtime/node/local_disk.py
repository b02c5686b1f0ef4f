"""A node's journals and spilled objects: on a disk of its own machine, and cleared away after it."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from obsray.base import hosts, layout, settings
from obsray.base.layout import ClusterFolder, NodeInfo
from obsray.history.store.lock import StoreLock
from obsray.runtime.node.options import NodeStartError

_LASTING_TEMPORARY = "/var/tmp"
"""Unlike /tmp, it is seldom in memory, and it outlives a reboot."""


def _path(text: str, what: str) -> Path:
    if re.match(r"(?!file://)[A-Za-z][A-Za-z0-9+.-]*://", text):
        raise NodeStartError(
            f"{what} must be a folder on this machine, and {text!r} is a URL. Choose a local disk, or mount it"
        )
    return Path(text.removeprefix("file://")).expanduser().absolute()


def chosen_spill_folder(option: str | None, node_id: str) -> Path | None:
    what = "object_spilling_directory" if option else settings.SPILL_DIR.variable
    chosen = option or settings.SPILL_DIR.get()
    return _path(chosen, what) / f"obsray-spill-{node_id}" if chosen else None


def prepare(folder: ClusterFolder, node_id: str) -> Path:
    """Returns the node's folder on a local disk, which is its folder in the home unless that is shared."""
    own = layout.make_private(folder.node(node_id))
    if chosen := settings.LOCAL_DIR.get():
        root = _path(chosen, settings.LOCAL_DIR.variable)
    elif hosts.is_shared(own):
        root = Path(_LASTING_TEMPORARY if os.access(_LASTING_TEMPORARY, os.W_OK) else tempfile.gettempdir())
    else:
        return own
    try:
        local = Path(tempfile.mkdtemp(prefix=f"obsray-{node_id}-", dir=layout.make_private(root)))
    except OSError as error:
        raise NodeStartError(
            f"cannot write to {root}: {error.strerror}. Set {settings.LOCAL_DIR.variable} to a local folder"
        ) from None
    folder.local(node_id).symlink_to(local)
    return local


def sweep(home: Path) -> None:
    """Clear away what this machine's killed nodes left. A node that may be running elsewhere is left alone."""
    for path in home.glob(".private/*/nodes/*/node.json"):
        folder = ClusterFolder(home / path.parents[2].name)
        node = layout.read_json(path, NodeInfo)
        if node is not None and node.spill_folder and folder.has_died_here(node):
            shutil.rmtree(node.spill_folder, ignore_errors=True)
            bring_journals_home(folder, node.node_id)
    for link in home.glob(".private/*/nodes/*/local"):
        if not (link.parent / "node.json").exists() and (link / "stopped").exists():
            bring_journals_home(ClusterFolder(home / link.parents[2].name), link.parent.name)


def bring_journals_home(folder: ClusterFolder, node_id: str) -> None:
    """Put what an ended node has not had stored where every machine can read it, and delete its local folder.

    While the history is being written, its writer may be reading these files, so they wait for a later sweep.
    """
    link, lock = folder.local(node_id), StoreLock(folder.history)
    if not link.is_dir():
        return
    with contextlib.suppress(OSError):
        try:
            if any(folder.journals(node_id).iterdir()):
                (link / "stopped").touch()
                if not lock.acquire(blocking=False):
                    return
                shutil.copytree(
                    folder.journals(node_id), folder.history / "journals" / node_id, dirs_exist_ok=True
                )
            local = link.resolve()
            link.unlink()
            shutil.rmtree(local)
        finally:
            lock.release()
