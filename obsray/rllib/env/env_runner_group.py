"""The runners of one algorithm. One that dies is replaced, and the others carry on meanwhile."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import obsray
from obsray.rllib.core.batches import Array
from obsray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from obsray.rllib.env.env_runner import EnvRunner
from obsray.rllib.env.making import Creator

if TYPE_CHECKING:
    from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig

_CLOSE_SECONDS = 5
_SEEDS_APART = 10_000
"""A runner's environments take consecutive seeds."""


class Witness(Protocol):
    def runner_failed(
        self, index: int, actor: str, error: BaseException, replacement: str | None
    ) -> None: ...

    def waiting(self, message: str, actor: str) -> None: ...


@dataclass(eq=False)
class _Runner:
    """One runner's actor, and its failures so far."""

    index: int
    actor: Any = None
    busy: Any = None
    """A call that must return before it is used again: its first, or one that was given up on."""
    restarts: int = 0
    failures_in_a_row: int = 0

    @property
    def actor_id(self) -> str:
        return str(self.actor._actor_id.hex())


class EnvRunnerGroup:
    """Sends calls and weights to an algorithm's runners, and replaces those that die."""

    def __init__(
        self, config: "AlgorithmConfig", creator: Creator, spec: RLModuleSpec, witness: Witness
    ) -> None:
        self._config, self._creator, self._spec, self._witness = config, creator, spec, witness
        self._weights: Any = None
        self.local_env_runner: EnvRunner | None = None
        self.restarts = 0
        self._runners = [_Runner(index + 1) for index in range(config.num_env_runners)]
        for runner in self._runners:
            self._start(runner)

    def _seed(self, index: int, restarts: int = 0) -> int | None:
        if self._config.seed is None:
            return None
        stream = (restarts * (self._config.num_env_runners + 1) + index) * 2 + self._config.in_evaluation
        return (self._config.seed * 1009 + stream) * _SEEDS_APART

    def _start(self, runner: _Runner) -> None:
        config = self._config
        kind = obsray.remote(config.env_runner_cls or EnvRunner).options(
            num_cpus=config.num_cpus_per_env_runner, resources=config.custom_resources_per_env_runner
        )
        runner.actor = kind.remote(
            config, self._creator, self._spec, runner.index, self._seed(runner.index, runner.restarts)
        )
        runner.busy = runner.actor.apply.remote(bool)

    def wait_until_ready(self, module: RLModule) -> None:
        """A runner that cannot even start is a mistake in the configuration, and is raised."""
        if not self._runners:
            kind = self._config.env_runner_cls or EnvRunner
            self.local_env_runner = kind(self._config, self._creator, self._spec, 0, self._seed(0), module)
        while starting := [runner for runner in self._runners if runner.busy is not None]:
            ready, _ = obsray.wait([runner.busy for runner in starting], timeout=self._patience)
            if not ready:
                self._complain(starting[0], "has not started")
            for runner in starting:
                if runner.busy in ready:
                    obsray.get(runner.busy)
                    runner.busy = None

    @property
    def _patience(self) -> float | None:
        config = self._config
        return config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s

    def _complain(self, runner: _Runner, what: str) -> None:
        message = f"EnvRunner {runner.index} {what} after {self._patience:g} s"
        self._witness.waiting(message, runner.actor_id)
        warnings.warn(f"{message}. See `obsray why {runner.actor_id[:12]}`", stacklevel=1)

    def num_remote_env_runners(self) -> int:
        return len(self._runners)

    def num_healthy_remote_env_runners(self) -> int:
        return sum(runner.busy is None for runner in self._runners)

    num_healthy_remote_workers = num_healthy_remote_env_runners

    def _replace(self, runner: _Runner, error: BaseException) -> None:
        config, old = self._config, runner.actor_id
        obsray.kill(runner.actor)
        runner.failures_in_a_row += 1
        hopeless = runner.failures_in_a_row > config.num_consecutive_env_runner_failures_tolerance
        if (
            config.restart_failed_env_runners
            and not hopeless
            and runner.restarts < config.max_num_env_runner_restarts
        ):
            runner.restarts += 1
            self.restarts += 1
            self._start(runner)
            self._witness.runner_failed(runner.index, old, error, runner.actor_id)
            return
        self._runners.remove(runner)
        self._witness.runner_failed(runner.index, old, error, None)
        if not (config.ignore_env_runner_failures and self._runners):
            raise error

    def _healthy(self) -> list[_Runner]:
        """Takes back those that have become ready, and waits only if there is no other."""
        while True:
            busy = {runner.busy: runner for runner in self._runners if runner.busy is not None}
            healthy = [runner for runner in self._runners if runner.busy is None]
            if not self._runners:
                raise RuntimeError("Every EnvRunner has failed, and none may be restarted")
            if not busy:
                return healthy
            ready, _ = obsray.wait(list(busy), timeout=0 if healthy else self._patience)
            if ready:
                runner = busy[ready[0]]
                if self._collect([runner], ready) and self._weights is not None:
                    self._collect([runner], [runner.actor.set_weights.remote(self._weights)])
            elif healthy:
                return healthy
            else:
                self._complain(self._runners[0], "is not ready, and nor is any other,")

    def _collect(self, runners: Sequence[_Runner], refs: Sequence[Any]) -> list[Any]:
        """The replies that came in time.

        Runners that failed are replaced, and slow ones left out until they answer.
        """
        ready, _ = obsray.wait(list(refs), num_returns=len(refs), timeout=self._patience)
        replies = []
        for runner, ref in zip(runners, refs, strict=True):
            runner.busy = None if ref in ready else ref
            if runner.busy is not None:
                self._complain(runner, "has not answered (see `sample_timeout_s`)")
                continue
            try:
                replies.append(obsray.get(ref))
            except obsray.exceptions.RayError as error:
                self._replace(runner, error)
        return replies

    def call(self, method: str, arguments: Callable[[int, int], tuple[Any, ...] | None]) -> list[Any]:
        """Call the healthy runners.

        `arguments` is given each one's position and their number; `None` leaves it out.
        """
        if self.local_env_runner is not None:
            return [getattr(self.local_env_runner, method)(*(arguments(0, 1) or ()))]
        healthy = self._healthy()
        given = {
            runner: args
            for at, runner in enumerate(healthy)
            if (args := arguments(at, len(healthy))) is not None
        }
        replies = self._collect(
            list(given), [getattr(runner.actor, method).remote(*args) for runner, args in given.items()]
        )
        if method in ("sample", "evaluate"):
            for runner in given:
                if runner.busy is None:
                    runner.failures_in_a_row = 0
        return replies

    def foreach_env_runner(
        self, func: Callable[[EnvRunner], Any], *, local_env_runner: bool = True
    ) -> list[Any]:
        if self.local_env_runner is not None and not local_env_runner:
            return []
        return self.call("apply", lambda *_: (func,))

    def sync_weights(self, weights: dict[str, Array]) -> None:
        """For remote runners. A local one shares the algorithm's module."""
        if self._runners:
            self._weights = obsray.put(weights)
            healthy = [runner for runner in self._runners if runner.busy is None]
            if healthy:
                self._collect(healthy, [runner.actor.set_weights.remote(self._weights) for runner in healthy])

    def stop(self) -> None:
        runners, self._runners = self._runners, []
        if self.local_env_runner is not None:
            self.local_env_runner.stop()
        if runners and obsray.is_initialized():
            if closing := [runner.actor.stop.remote() for runner in runners if runner.busy is None]:
                with contextlib.suppress(obsray.exceptions.RayError):
                    obsray.get(closing, timeout=_CLOSE_SECONDS)
            for runner in runners:
                obsray.kill(runner.actor)
