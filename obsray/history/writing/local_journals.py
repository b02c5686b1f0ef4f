"""The journals that the aggregator reads for itself, and when a writer can be forgotten.

They are the head's, and those that a dead node left on this machine, since its relay may have died with it.
A relay that did not can be shipping the same files, so a writer is remembered until neither side has them.
"""

from collections.abc import Collection, Iterator

from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.journals import JournalReader
from obsray.history.store.sequences import Sequences


class LocalJournals:
    """A reader for each node whose journals the aggregator reads from its own disk."""

    def __init__(
        self, folder: ClusterFolder, head_id: str, sequences: Sequences, shared: bool = False
    ) -> None:
        self._folder, self._head_id, self._sequences = folder, head_id, sequences
        self._readers = {head_id: JournalReader(folder.journals(head_id))}
        self._last_shipped: dict[str, frozenset[str]] = {}
        self._reported: dict[str, frozenset[str]] = {}
        self._own_nodes = {head_id}
        self._shared = shared

    def __iter__(self) -> Iterator[JournalReader]:
        return iter(self._readers.values())

    def of(self, node_id: str) -> JournalReader | None:
        return self._readers.get(node_id)

    def own_nodes(self) -> set[str]:
        """The nodes that write to the head's folder. Each raylet that the head has had is one."""
        writers = self._readers[self._head_id].all_writers()
        # A GCS's journal may be that of an earlier head, written again from the database.
        self._own_nodes.update(writer.node_id for writer in writers if writer.source != "gcs")
        return self._own_nodes

    def follow_the_dead(self, dead: Collection[str]) -> list[JournalReader]:
        """Let go of those that have been read to the end. Returns the readers that are new."""
        left = {node for node in liveness.journal_nodes(self._folder) if node in dead} if dead else set()
        for node_id in self._readers.keys() - left - {self._head_id}:
            if node_id in dead and not self._readers[node_id].writers():
                del self._readers[node_id]
                if node_id in self._last_shipped:
                    self._sequences.forget({node_id: self._last_shipped.pop(node_id)})
        return self._adopt(left)

    def adopt_all(self) -> None:
        self._adopt(set(liveness.journal_nodes(self._folder)))

    def shipped(self, node_id: str, present: frozenset[str], last: bool) -> None:
        """A relay has said which writers still have files."""
        reader = self._readers.get(node_id)
        self._reported[node_id] = present.union(reader.writers()) if reader else present
        if reader and last:
            self._last_shipped[node_id] = present

    def forget_shipped(self) -> None:
        """Act on what relays have said, for all of them in one pass."""
        if self._reported:
            self._sequences.forget(self._reported)
            self._reported = {}

    def forget_own_dead(self) -> None:
        present = self._readers[self._head_id].writers()
        if self._shared:  # The database may still have a GCS's events, which a later head would write again.
            present += [key for key, each in self._sequences.writers.items() if each.writer.source == "gcs"]
        self._sequences.forget(dict.fromkeys(self.own_nodes(), present))

    def _adopt(self, nodes: set[str]) -> list[JournalReader]:
        new = {node: JournalReader(self._folder.journals(node)) for node in nodes - self._readers.keys()}
        self._readers |= new
        return list(new.values())
