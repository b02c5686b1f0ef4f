"""Saved algorithms and modules.

A folder has `rllib_checkpoint.json`, `{"format": 1, "kind": ...}`, and `state.pkl`. The pickle is replaced in
one step and holds all that its object needs, so a save that is cut short leaves the last one.
"""

import json
import os
import pickle
import posixpath
import tempfile
from typing import Any

from obsray.base import pickling, stored
from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import StorageError

FORMAT = 1
MODULE_FOLDER = "learner_group/learner/rl_module/default_policy"
_HEADER = "rllib_checkpoint.json"
_STATE = "state.pkl"

Place = str | os.PathLike[str] | Checkpoint


def locate(path: Place | None, filesystem: Any = None) -> Checkpoint:
    if isinstance(path, Checkpoint):
        return path
    return Checkpoint(tempfile.mkdtemp(prefix="rllib_") if path is None else path, filesystem)


def as_given(path: Place | None, place: Checkpoint) -> str:
    """What `save_to_path` returns. A URL stays whole, so that `from_checkpoint` can be given it."""
    return path if isinstance(path, str) and place.remote is not None else place.path


def inside(place: Checkpoint, folder: str) -> Checkpoint:
    return Checkpoint(posixpath.join(place.path, folder), place.filesystem)


def write(place: Checkpoint, kind: str, state: dict[str, Any]) -> None:
    place.filesystem.create_dir(place.path)
    files.write(place.filesystem, posixpath.join(place.path, _STATE), pickling.dumps(state))
    files.write(
        place.filesystem,
        posixpath.join(place.path, _HEADER),
        json.dumps({"format": FORMAT, "kind": kind}).encode(),
    )


def read(place: Checkpoint, kind: str) -> dict[str, Any]:
    header, state = (
        files.read(place.filesystem, posixpath.join(place.path, name)) for name in (_HEADER, _STATE)
    )
    if header is None or state is None:
        raise FileNotFoundError(
            f"{place.path} is not a checkpoint of obsray.rllib: it needs {_HEADER} and {_STATE}"
        )
    try:
        described = json.loads(header)
        if described["format"] != FORMAT:
            raise StorageError(f"{place.path} has format {described['format']}; this obsray reads {FORMAT}")
        if described["kind"] != kind:
            raise StorageError(f"{place.path} holds a saved {described['kind']}, and not a saved {kind}")
        return dict(stored.loads(state))
    except (ValueError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise StorageError(f"The checkpoint in {place.path} is damaged: {error!r}") from error
