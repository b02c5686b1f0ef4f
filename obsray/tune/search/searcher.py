"""What proposes configurations."""

import os
from pathlib import Path
from typing import Any

from obsray.base import pickling, stored


class Searcher:
    """Subclass this to add a search algorithm. Its state is pickled with the experiment's."""

    FINISHED = "FINISHED"
    """From `suggest`: there will be no more."""

    def __init__(self, metric: str | None = None, mode: str | None = None) -> None:
        if isinstance(metric, list | tuple):
            raise ValueError("Searching for several objectives at once is not supported: give one `metric`")
        if mode not in (None, "min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}")
        self._metric = metric
        self._mode = mode

    @property
    def metric(self) -> str | None:
        return getattr(self, "_metric", None)

    @property
    def mode(self) -> str | None:
        return getattr(self, "_mode", None)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        """Called once, before the first `suggest`, with the Tuner's metric, mode and space."""
        self._metric = self.metric or metric
        self._mode = self.mode or mode
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """Values to lay over the space; `None` to wait until a running trial has ended; or `FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define `suggest`")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """A trial reported. The result is flat: nested keys are `a/b`."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """A trial ended, with its last result."""

    def on_pause(self, trial_id: str) -> None:
        """A scheduler paused the trial."""

    def on_unpause(self, trial_id: str) -> None:
        """The trial runs again."""

    def add_evaluated_point(
        self,
        parameters: dict[str, Any],
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """Learn from a configuration that this searcher did not suggest."""

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Write what it has learnt, for a searcher of another search to `restore`."""
        Path(checkpoint_path).write_bytes(pickling.dumps(self.get_state()))

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """The file is a pickle, so it must be one that you trust."""
        self.set_state(stored.loads(Path(checkpoint_path).read_bytes()))


class ConcurrencyLimiter(Searcher):
    """Lets a searcher have only so many trials running.

    With `batch`, each batch ends before the next starts.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        if not isinstance(searcher, Searcher):
            raise TypeError(f"ConcurrencyLimiter needs a Searcher; got {searcher!r}")
        if max_concurrent < 1:
            raise ValueError(f"`max_concurrent` must be at least 1; got {max_concurrent}")
        super().__init__(searcher.metric, searcher.mode)
        self.searcher = searcher
        self.max_concurrent = max_concurrent
        self.batch = batch
        self._running: set[str] = set()
        self._in_batch = 0

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        return self.searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if not self._running:
            self._in_batch = 0
        if (self._in_batch if self.batch else len(self._running)) >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self._running.add(trial_id)
            self._in_batch += 1
        return suggestion

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._running.discard(trial_id)
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def on_pause(self, trial_id: str) -> None:
        self._running.discard(trial_id)
        self.searcher.on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self._running.add(trial_id)
        self.searcher.on_unpause(trial_id)

    def add_evaluated_point(
        self,
        parameters: dict[str, Any],
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        self.searcher.add_evaluated_point(parameters, value, error, pruned, intermediate_values)
