"""The actor that one rank runs in."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import obsray
from obsray.train import session
from obsray.train.checkpoint import Checkpoint
from obsray.train.context import TrainContext
from obsray.train.messages import Arrival, Ended, Release, Whereabouts
from obsray.train.storage import RunStorage

CONCURRENCY = 3
"""One thread each for `run`, `advance` and `whereabouts`."""
_STILL_SECONDS = 0.5
_FRAMES = 8
_COLLECTIVES = os.path.join("torch", "distributed", "")


class Location(NamedTuple):
    """A worker's node, address and GPUs."""

    node_id: str
    address: str
    gpu_ids: list[str]


class TrainWorker:
    """Runs the training function of one rank, and answers the controller meanwhile."""

    def __init__(self) -> None:
        self._thread: int | None = None

    def locate(self) -> Location:
        node_id = obsray.get_runtime_context().get_node_id()
        return Location(node_id, obsray.util.get_node_ip_address(), [str(i) for i in obsray.get_gpu_ids()])

    def join(
        self, context: TrainContext, storage: RunStorage, attempt_id: str, checkpoint: Checkpoint | None
    ) -> None:
        session.current = session.Session(context, storage, attempt_id, checkpoint)

    def execute(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        shards: dict[str, Any],
        surroundings: Callable[[], AbstractContextManager[Any]],
    ) -> Any:
        current = session.require("run")
        current.shards, self._thread = shards, threading.get_ident()
        try:
            with surroundings():
                current.begin_step()
                value = function(*args)
            current.settle()
            return None if current.context.world_rank else value
        finally:
            current.arrivals.put(Ended(time.time()))

    def advance(self, release: Release | None) -> Arrival | Ended:
        """Let the function go on from its last meeting, and return at its next."""
        current = session.require("advance")
        if release is not None:
            current.releases.put(release)
        return current.arrivals.get()

    def whereabouts(self) -> Whereabouts:
        """Where the function is, and whether it stays in one collective for a while."""
        current = session.require("whereabouts")
        before, since = sys._current_frames().get(self._thread or 0), current.waiting_since
        time.sleep(_STILL_SECONDS)
        frame = sys._current_frames().get(self._thread or 0)
        if frame is None:
            return Whereabouts("It is still loading the training function and its imports.", False)
        held = since is not None and since == current.waiting_since
        held |= frame is before and _COLLECTIVES in frame.f_code.co_filename
        frames = traceback.extract_stack(frame)
        start = max((i for i, each in enumerate(frames) if each.filename == __file__), default=-1) + 1
        return Whereabouts("".join(traceback.format_list(frames[start:][-_FRAMES:])), held)
