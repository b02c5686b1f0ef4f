"""Tracks each process's next sequence number: a lower one is a duplicate, and a higher one means lost records."""

from collections.abc import Collection, Mapping

import msgspec

from obsray.telemetry.records import Writer

_NAMED_TAILS = 100


class WriterProgress(msgspec.Struct, omit_defaults=True):
    """How far one writer's journal has been taken."""

    writer: Writer
    next: int = 1
    sealed: bool = False
    unreachable: bool = False
    """Its node or its cluster has ended, and its journal was not read to the end."""


class Sequences(msgspec.Struct):
    """Which numbers of each writer have been taken, and the totals for the audit. Saved with each commit."""

    writers: dict[str, WriterProgress] = msgspec.field(default_factory=dict, name="accounts")
    numbered: int = 0
    """Sequence numbers accounted for, of all writers and kinds of record."""
    lost: int = 0
    logs_cut: int = 0
    metric_updates: int = 0
    repeated_stacks: int = 0
    torn: int = 0
    """Writers that were read to the end, but whose end was damaged."""
    torn_writers: list[Writer] = []

    def take(self, writer: Writer, first: int, count: int) -> tuple[int, int]:
        """Enter `count` numbers from `first`. Returns how many are repeats, and how many were skipped."""
        progress = self.writers.get(writer.id)
        if progress is None:
            progress = self.writers[writer.id] = WriterProgress(writer)
        if progress.sealed:
            return count, 0
        repeats, lost = min(max(progress.next - first, 0), count), max(first - progress.next, 0)
        progress.next += lost + count - repeats
        self.numbered += lost + count - repeats
        self.lost += lost
        return repeats, lost

    def seal(self, writer: Writer, uncertain: bool) -> bool:
        """Returns whether this is news."""
        progress = self.writers[writer.id]
        if progress.sealed:
            return False
        progress.sealed, progress.unreachable = True, False
        if uncertain:
            self.torn += 1
            self.torn_writers = [*self.torn_writers, writer][:_NAMED_TAILS]
        return True

    def forget(self, present: Mapping[str, Collection[str]]) -> None:
        """Forget sealed writers whose files are gone: they cannot repeat. `present` has those with files, by node."""
        for writer in [progress.writer for progress in self.writers.values() if progress.sealed]:
            if writer.node_id in present and writer.id not in present[writer.node_id]:
                del self.writers[writer.id]

    def give_up_on(self, node_id: str | None, sparing: Collection[str] = ()) -> list[Writer]:
        """Mark the unsealed writers of a node, or of all nodes, as having an unknown tail."""
        writers = [
            progress
            for key, progress in self.writers.items()
            if not (progress.sealed or progress.unreachable or key in sparing)
            and node_id in (None, progress.writer.node_id)
        ]
        for progress in writers:
            progress.unreachable = True
        return [progress.writer for progress in writers]

    def unreachable(self) -> list[Writer]:
        return [progress.writer for progress in self.writers.values() if progress.unreachable]

    def unsealed(self) -> int:
        return self.torn + len(self.unreachable())
