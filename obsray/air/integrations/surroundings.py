"""Which trial or training run the calling code belongs to."""

from typing import Any, NamedTuple, Self

from obsray.train import session
from obsray.tune import context


class Surroundings(NamedTuple):
    experiment_name: str | None = None
    trial_id: str | None = None
    trial_name: str | None = None
    rank: int = 0


def surroundings() -> Surroundings:
    if session.current is not None:
        return Surroundings(session.current.context.experiment_name, rank=session.current.context.world_rank)
    if (trial := context.current) is not None:
        return Surroundings(trial.experiment_name, trial.trial_id, trial.trial_name)
    return Surroundings()


class Silent:
    """Stands for a tracker on the ranks that do not log: it takes any call, and does nothing."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass
