"""The history as Chrome's trace events, which Perfetto opens: a process for a node, a thread for a worker."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from obsray.base.ids import short
from obsray.explain.attempts import Attempt
from obsray.explain.evidence import Evidence


class _Tracks:
    """Slices on one track must not overlap, so an actor that runs calls at once gets several."""

    def __init__(self, evidence: Evidence) -> None:
        self._hosts = {node.entity_id: node.label for node in evidence.records("node", limit=None)}
        self.nodes: dict[str, int] = {}
        self._by_worker: dict[str, list[list[int]]] = {}
        self._numbers = itertools.count(1)

    def place(self, attempt: Attempt) -> tuple[int, int, list[dict[str, Any]]]:
        """Its process, its thread, and the records that name those that are new."""
        names = []
        if attempt.node_id not in self.nodes:
            self.nodes[attempt.node_id] = next(self._numbers)
            title = f"node {short(attempt.node_id)} {self._hosts.get(attempt.node_id) or ''}".strip()
            names.append(_name("process_name", self.nodes[attempt.node_id], 0, title))
        pid = self.nodes[attempt.node_id]
        tracks = self._by_worker.setdefault(attempt.worker_id, [])
        track = next(
            (track for track in tracks if track[1] <= attempt.started or attempt.ended <= track[2]), None
        )
        if track is None:
            track = [next(self._numbers), attempt.ended, attempt.started]
            tracks.append(track)
            owner = attempt.label.partition(".")[0] if attempt.actor else "worker"
            names.append(_name("thread_name", pid, track[0], f"{owner} {short(attempt.worker_id)}"))
        track[1:] = max(track[1], attempt.ended), min(track[2], attempt.started)
        return pid, track[0], names


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def trace(attempts: Iterable[Attempt], evidence: Evidence) -> Iterator[dict[str, Any]]:
    """Times are microseconds since 1970."""
    tracks = _Tracks(evidence)
    for attempt in attempts:
        pid, tid, names = tracks.place(attempt)
        yield from names
        start = attempt.started // 1000
        details = {
            "task_id": attempt.task_id,
            "attempt": attempt.attempt,
            "state": attempt.state,
            "waited_us": max(attempt.started - attempt.submitted, 0) // 1000,
            **({"reason": attempt.reason} if attempt.reason else {}),
        }
        yield {
            "ph": "X", "cat": "task", "name": attempt.label, "pid": pid, "tid": tid,
            "ts": start, "dur": attempt.ended // 1000 - start, "args": details,
        }  # fmt: skip
    for event in evidence.events(name="node.*") + evidence.events(name="actor.restarting"):
        if event.severity in ("warning", "error"):
            yield {
                "ph": "i", "s": "g", "cat": event.entity, "name": event.name, "pid": 0, "tid": 0,
                "ts": event.time // 1000, "args": {"id": event.entity_id, "reason": event.reason},
            }  # fmt: skip


def write(records: Iterable[dict[str, Any]], filename: str | os.PathLike[str]) -> None:
    with Path(filename).open("wb") as file:
        file.write(b"[")
        for index, record in enumerate(records):
            file.write((b",\n" if index else b"\n") + msgspec.json.encode(record))
        file.write(b"\n]\n")
