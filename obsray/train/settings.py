"""Tells a run that is being resumed from another run that was given the same name.

`settings.json` in the run's folder has `format`, whether the run `finished`, and the `settings` under which
its latest checkpoint was made. Numbers are stored as they are. Other values may be large or secret, and are
stored as digests.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from obsray.train import files
from obsray.train.callbacks import TrainRunContext
from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import RunStorage, StorageError, flatten

FORMAT = 1
_FILE = "settings.json"
_CODE = "the training function"
_WORKERS = "num_workers"
_LENGTH = re.compile(
    r"(?:.*/)?(?:(?:n|num|max|total)_?)?(?:train(?:ing)?_|boost_)?(?:epoch|step|iter|iteration|round)s?", re.I
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")

Settings = dict[str, Any]


def _described(value: Any) -> Any:
    """As JSON, and the same in every process that is given an equal value."""
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_described(item), sort_keys=True) for item in value)
    if getattr(value, "ndim", 0) and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if type(value).__module__.startswith("obsray.") and not isinstance(value, Checkpoint):
        return type(value).__name__  # References, handles and datasets have other ids in each cluster.
    described = files.plain(value)
    return _ADDRESS.sub("", described) if isinstance(described, str) else described


def _stored(value: Any) -> Any:
    described = _described(value)
    if described is None or (isinstance(described, int | float) and described == described):
        return described
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def _code(function: Callable[..., Any]) -> list[Any]:
    """Its source, and the numbers that it takes from the scopes around it."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        outer = inspect.getclosurevars(function)
        names = {**outer.globals, **outer.nonlocals}
        numbers = {name: value for name, value in names.items() if isinstance(value, int | float)}
        return [inspect.getsource(function), numbers]
    return [getattr(function, "__qualname__", type(function).__name__)]


def of(run: TrainRunContext, function: Callable[..., Any], first: Checkpoint | None) -> Settings:
    config = run.train_loop_config or {}
    values = {
        **flatten({"train_loop_config": config} if config else {}),
        "resume_from_checkpoint": first,
        "datasets": sorted(run.datasets),
        _WORKERS: run.scaling_config.num_workers,
        _CODE: _code(function),
    }
    return {name: _stored(value) for name, value in values.items()}


@dataclasses.dataclass(frozen=True)
class Change:
    """One setting that differs from the earlier run's. A value that is not a number is a digest."""

    name: str
    before: Any
    now: Any

    @property
    def carries_on(self) -> bool:
        """Whether a finished run may be given it in order to train for longer."""
        if self.name in (_CODE, _WORKERS):
            return True
        counts = type(self.before) is int and type(self.now) is int
        return counts and self.now > self.before and bool(_LENGTH.fullmatch(self.name))

    def __str__(self) -> str:
        if isinstance(self.before, str) or isinstance(self.now, str):
            return f"{self.name} differs"
        return f"{self.name} was {self.before}, and is now {self.now}"


def changes(before: Settings, now: Settings) -> list[Change]:
    return [
        Change(name, before.get(name), now.get(name))
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def read(storage: RunStorage) -> tuple[Settings, bool] | None:
    """The settings of the run in a folder, and whether it finished."""
    path = storage.file(_FILE)
    if (data := files.read(storage.filesystem, path)) is None:
        return None
    try:
        stored = json.loads(data)
        if stored["format"] != FORMAT:
            raise StorageError(f"{path} has format {stored['format']}; this obsray reads {FORMAT}")
        return dict(stored["settings"]), bool(stored["finished"])
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged: {error!r}") from error


def write(storage: RunStorage, settings: Settings, *, finished: bool) -> None:
    stored = {"format": FORMAT, "finished": finished, "settings": settings}
    files.write(storage.filesystem, storage.file(_FILE), json.dumps(stored).encode())


def refusal(storage: RunStorage, changed: list[Change], what: str) -> ValueError:
    assert storage.latest is not None
    return ValueError(
        f"{storage.uri} holds a run with other settings ({'; '.join(map(str, changed))}), {what}. "
        "Give this run another `name`. To start from the earlier one's last checkpoint, also pass "
        f"resume_from_checkpoint=Checkpoint({storage.latest.checkpoint.uri!r})"
    )
