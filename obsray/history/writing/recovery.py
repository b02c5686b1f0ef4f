"""Writing the store when no aggregator does: after a crash, or to import another system's events."""

import contextlib
from collections.abc import Iterator, Sequence

from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.archive import progress
from obsray.history.journals import JournalReader
from obsray.history.model import HistoryError
from obsray.history.store import manifest
from obsray.history.store.files import Folder, Overlay
from obsray.history.store.lock import StoreLock
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import inference
from obsray.history.writing.pipeline import Pipeline


def recover(folder: ClusterFolder) -> Snapshot:
    """Store an ended cluster's journals and close what is open; in memory, if the folder is read-only."""
    if folder.is_copy() and manifest.load(Folder(folder.history)).ended is None:
        # Its cluster may be running still, and the folder may be copied over again.
        return _recover(folder, Overlay(folder.history), may_go_on=True)
    lock = StoreLock(folder.history)
    try:
        lock.acquire(blocking=True)
        return _recover(folder, Folder(folder.history))
    except OSError:
        return _recover(folder, Overlay(folder.history))
    finally:
        lock.release()


def _recover(folder: ClusterFolder, files: Folder, may_go_on: bool = False) -> Snapshot:
    info = folder.info()
    last_sign_of_life = info.started if info else 0

    def clock() -> int:
        """Not the time of recovery, which could be weeks later, and differs between copies."""
        latest = (
            s.latest for table in pipeline.store.snapshot.manifest.tables.values() for s in table.segments
        )
        return max([last_sign_of_life, *latest]) + 1

    pipeline = Pipeline(files, info.cluster_id if info else "", clock)
    before = pipeline.store.snapshot
    readers = [JournalReader(folder.journals(node_id)) for node_id in liveness.journal_nodes(folder)]
    head = folder.head()
    may_be_resumed = head is not None and head.resumable
    # A later head that takes the history from the archive would need these journals again.
    needed = may_be_resumed and before.manifest.ended != "SHUTDOWN" and progress.load(folder) is not None
    try:
        drain(pipeline, readers, release=not (isinstance(files, Overlay) or needed))
    finally:
        for reader in readers:
            reader.close()
    changed = pipeline.store.snapshot.manifest.sequences != before.manifest.sequences
    if (before.manifest.ended is None or changed) and (pipeline.entities.shut_down or not may_go_on):
        lost = (
            before.manifest.ended != "SHUTDOWN" and not pipeline.entities.shut_down and before.manifest.infers
        )
        live = {writer.id for reader in readers for writer in reader.live_writers()}
        if lost and may_be_resumed:
            pipeline.suppose_lost(live)
        else:
            pipeline.end_cluster(inference.CLUSTER_LOST if lost else inference.SHUTDOWN, live)
    if pipeline.uncommitted or pipeline.store.snapshot.open_rows:
        pipeline.commit(finish=True)
    return pipeline.store.snapshot


def drain(pipeline: Pipeline, readers: Sequence[JournalReader], release: bool = True) -> None:
    """Store all that these journals hold now."""
    marks = [(reader, reader.mark()) for reader in readers]
    while unfinished := [reader for reader, mark in marks if not reader.reached(mark)]:
        for reader in unfinished:
            for chunk in reader.poll(thorough=True):
                pipeline.incoming.take(chunk)
        pipeline.commit()
        for reader in unfinished if release else ():
            reader.release()


@contextlib.contextmanager
def writing(folder: ClusterFolder) -> Iterator[Pipeline]:
    """Add another system's records to a history that no cluster is writing. Nothing is inferred from them."""
    lock = StoreLock(folder.history)
    if not lock.acquire(blocking=False):
        raise HistoryError(f"another process is writing {folder.history}; wait for it to end")
    try:
        pipeline = Pipeline(Folder(folder.history), folder.history.name)
        pipeline.store.next.infers = False
        yield pipeline
        pipeline.end_cluster(inference.SHUTDOWN)
        pipeline.commit(finish=True)
    finally:
        lock.release()
