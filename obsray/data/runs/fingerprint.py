"""Tells whether two runs have the same plan and the same inputs."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from obsray.data.blocks import digests, tables
from obsray.data.context import DataContext
from obsray.data.plan import nodes
from obsray.data.plan.hashing import Hasher
from obsray.data.runs.execution import Execution
from obsray.data.work.pieces import PieceQueue

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Fingerprint:
    """Digests of a plan's steps and of its inputs."""

    steps: list[tuple[str, str]]
    """The name and digest of each step. Resources and concurrency are left out: they change no row."""
    inputs: dict[str, str]
    """For each file its size and time, and for rows in memory their digest."""


def of(plan: nodes.Node, settings: Any, of_rows: Callable[[nodes.Input], str] | None = None) -> Fingerprint:
    steps: list[tuple[str, str]] = []
    inputs = {}
    for node in nodes.walk(plan):
        hasher = Hasher()
        hasher.add(len(node.inputs))
        if isinstance(node, nodes.Input):
            inputs[f"{node.name} (step {len(steps)})"] = (of_rows or _of_rows)(node)
        else:
            hasher.add({k: v for k, v in vars(node).items() if k not in ("inputs", "compute")})
        steps.append((node.name, hasher.digest()))
        inputs |= {file.path: f"{file.size} bytes, changed at {file.changed}" for file in hasher.files}
        if len(hasher.files) > 1:
            order = hashlib.sha256(ascii([file.path for file in hasher.files]).encode()).hexdigest()
            inputs[f"the list of files of {node.name} (step {len(steps) - 1})"] = order
    hasher = Hasher()
    hasher.add(settings)
    return Fingerprint([*steps, ("the write's options", hasher.digest())], inputs)


def _of_rows(node: nodes.Input) -> str:
    """The same however they are cut into blocks."""
    queue, digest = PieceQueue(piece for piece in node.pieces if piece.rows), 0
    with Execution(
        nodes.Input((), (), "Fingerprint"), DataContext(enable_progress_bars=False), None
    ) as execution:
        list(execution.pieces())
        while queue:
            table = tables.concat([execution.fetch(piece) for piece in queue.take(_ROWS_AT_ONCE)])
            digest = digests.of_text(digests.of_table(table), digest)
    return f"{digest:x}"
