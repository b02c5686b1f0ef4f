"""The identity of a block: the task that made it, its place among that task's blocks, and its checksum.

A block knows how it was made, back to the reads, without keeping the blocks on the way alive.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import obsray
from obsray.base.exceptions import GetTimeoutError, ObjectLostError, ObjectStoreFullError, RayError

if TYPE_CHECKING:
    from obsray.data.execution.launchers import Job
    from obsray.data.execution.task import Assignment

_PROBE_SECONDS = 60


class Block:
    """Shared by all pieces of one block, so that a rebuilt value reaches them all."""

    __slots__ = ("__weakref__", "digest", "index", "lineage", "value")

    def __init__(
        self, value: Any, digest: int | None = None, lineage: "Lineage | None" = None, index: int = 0
    ) -> None:
        self.value = value
        """An ObjectRef, a small table, or `None` while it has to be rebuilt."""
        self.digest = digest
        self.lineage = lineage
        self.index = index
        if lineage is not None:
            lineage.in_use[index] = weakref.ref(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.value, self.digest, self.lineage, self.index)

    @property
    def lost(self) -> bool:
        return self.value is None

    @property
    def stored(self) -> bool:
        return not isinstance(self.value, pa.Table)

    def probe(self) -> bool:
        """Whether it is lost, found by reading it. Raises if it is, and cannot be rebuilt."""
        try:
            if self.stored and not self.lost:
                with contextlib.suppress(ObjectStoreFullError, GetTimeoutError):
                    obsray.get(self.value, timeout=_PROBE_SECONDS)
        except RayError:
            if self.lineage is None:
                raise
            self.value = None
        return self.lost

    def fetch(self) -> pa.Table:
        value = self.value
        if value is None:
            raise ObjectLostError("a block of the dataset was lost")
        return value if isinstance(value, pa.Table) else obsray.get(value)


class Lineage:
    """How to run one task again, and the checksums of the blocks that it has given."""

    def __init__(self, job: "Job", assignment: "Assignment", inputs: Sequence[Block], final: bool) -> None:
        self.job = job
        self.assignment = assignment
        self.final = final
        """False for a round of an exchange."""
        self.node: str | None = None
        """Where it last ran."""
        self.digests: list[int | None] = []
        self.in_use: dict[int, weakref.ref[Block]] = {}
        self.fruitless_rebuilds = 0
        """How often it has run again since one of its blocks was last read."""
        self._inputs = [
            (block.lineage, block.index) if block.lineage is not None and block.stored else _alone(block)
            for block in inputs
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "in_use": {}}

    def add(self, value: Any, digest: int | None) -> Block:
        self.digests.append(digest)
        return Block(value, digest, self, len(self.digests) - 1)

    def used(self, index: int) -> Block | None:
        """That block, if anything still holds it."""
        reference = self.in_use.get(index)
        return reference() if reference else None

    def inputs(self) -> list[Block]:
        """Those that have been freed come back as lost."""
        return [one if isinstance(one, Block) else one[0]._block(one[1]) for one in self._inputs]

    def _block(self, index: int) -> Block:
        return self.used(index) or Block(None, self.digests[index], self, index)


def _alone(block: Block) -> Block:
    return Block(block.value, block.digest)
