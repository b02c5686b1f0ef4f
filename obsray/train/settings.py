"""Tells a run that is being resumed from another run that was given the same name.

`settings.json` in the run's folder has `format`, whether the run `finished`, and the `settings` under which
its latest checkpoint was made. Numbers are stored as they are. Other values may be large or secret, and are
stored as digests.
"""

import dataclasses
import json
import numbers
import re
from collections.abc import Callable
from typing import Any

from obsray.train import files
from obsray.train.callbacks import TrainRunContext
from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import RunStorage, StorageError, flatten

FORMAT = 1
_FILE = "settings.json"
_CODE = "the training function"
_WORKERS = "num_workers"
_DATASET = "the dataset "
_LENGTH = re.compile(
    r"(?:.*/)?(?:(?:n|num|max|total)_?)?(?:train(?:ing)?_|boost_)?(?:epoch|step|iter|iteration|round)s?", re.I
)

Settings = dict[str, Any]


def _stored(value: Any) -> Any:
    from obsray.train import digests  # It imports numpy and Data, which a worker does not need.

    if value is None or (isinstance(value, numbers.Real) and value == value):
        number = files.plain(value)
        if not isinstance(number, str):
            return number
    return digests.of(value)


def of(run: TrainRunContext, function: Callable[..., Any], first: Checkpoint | None) -> Settings:
    config = run.train_loop_config or {}
    values = {
        **flatten({"train_loop_config": config} if config else {}),
        "resume_from_checkpoint": first,
        "datasets": sorted(run.datasets),
        **{_DATASET + name: dataset for name, dataset in run.datasets.items()},
        _WORKERS: run.scaling_config.num_workers,
        _CODE: function,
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
        if self.name in (_CODE, _WORKERS) or self.name.startswith(_DATASET):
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
