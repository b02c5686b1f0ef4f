"""The events, metrics and spans of one algorithm."""

import atexit
import contextlib
import math
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import obsray.events
from obsray.base import ids
from obsray.train.summaries import bounded, headline, traceback_of
from obsray.tune import context
from obsray.util.metrics import instrument
from obsray.util.tracing import get_tracer

_tracer = get_tracer("obsray.rllib")
_returns = instrument("obsray_rllib_episode_return")
_steps = instrument("obsray_rllib_env_steps_total")
_episodes = instrument("obsray_rllib_episodes_total")
_phases = instrument("obsray_rllib_phase_seconds_total")
_failures = instrument("obsray_rllib_env_runner_failures_total")


class Recorder:
    """Writes one algorithm's telemetry, and times the phases of its current iteration."""

    def __init__(self, name: str, config: Any, *, many_short_steps: bool) -> None:
        self.id = ids.random_id(8)
        self.progress = {"iteration": 0, "env_steps": 0}
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Of the current iteration, by phase."""
        self._calls: Counter[str] = Counter()
        self._name, self._summed = name, many_short_steps
        env = config.env if isinstance(config.env, str) else getattr(config.env, "__name__", "custom")
        self._labels = {"algorithm": name, "env": env}
        self._error: BaseException | None = None
        self._open = True
        trial = context.current.trial_id if context.current else None
        self.event(
            "algorithm.pending",
            env=env,
            env_runners=config.num_env_runners,
            learners=config.num_learners,
            trial=trial,
        )
        _failures.add(0, self._labels)
        atexit.register(self.close, "algorithm.stopped")

    def event(
        self, name: str, message: str | None = None, reason: str | None = None, **attributes: Any
    ) -> None:
        obsray.events.record(
            name, self.id, label=self._name, reason=reason, message=message, attributes=attributes
        )

    def _raised(self, name: str, error: BaseException, **attributes: Any) -> None:
        self.event(name, headline(error), "EXCEPTION", traceback=traceback_of(error), **attributes)

    def close(self, name: str = "algorithm.finished", error: BaseException | None = None) -> None:
        if not self._open:
            return
        self._open = False
        atexit.unregister(self.close)
        if error := error or self._error:
            self._raised("algorithm.failed", error)
        else:
            self.event(name, **self.progress)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def iteration(self, number: int) -> Iterator[None]:
        self.seconds.clear()
        self._calls.clear()
        began = time.time_ns()
        attributes = {"obsray.algorithm": self.id, "obsray.iteration": number}
        with _tracer.start_as_current_span(f"{self._name} iteration", attributes=attributes):  # type: ignore[arg-type]
            try:
                yield
            except Exception as error:
                self._error = error
                self._raised("algorithm.errored", error, **self.progress)
                raise
            self._error = None
            for phase, calls in self._calls.items():
                ended = began + int(self.seconds[phase] * 1e9)
                _tracer.start_span(phase, start_time=began, attributes={"obsray.summed_calls": calls}).end(
                    ended
                )
                began = ended

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A span.

        Where phases alternate thousands of times, each gets one span as long as all its turns together.
        """
        summed = self._summed and name != "evaluation"
        started = time.perf_counter()
        with contextlib.nullcontext() if summed else _tracer.start_as_current_span(name):
            yield
        self.seconds[name] += time.perf_counter() - started
        if summed:
            self._calls[name] += 1

    def _returns(self, use: str, stats: dict[str, Any]) -> dict[str, Any]:
        for statistic in ("mean", "min", "max"):
            if math.isfinite(value := stats[f"episode_return_{statistic}"]):
                _returns.set(value, self._labels | {"use": use, "statistic": statistic})
        return {
            **self.progress,
            "return_mean": bounded(stats["episode_return_mean"]),
            "episodes": stats["num_episodes"],
        }

    def iterated(self, stats: dict[str, Any], learner: dict[str, Any]) -> None:
        self.event(
            "algorithm.iterated",
            seconds=dict(self.seconds),
            learner=bounded(learner),
            **self._returns("training", stats),
        )
        _steps.add(stats["num_env_steps_sampled"], self._labels)
        _episodes.add(stats["num_episodes"], self._labels)
        for phase, seconds in self.seconds.items():
            _phases.add(seconds, self._labels | {"phase": phase})

    def evaluated(self, stats: dict[str, Any]) -> None:
        self.event("algorithm.evaluated", **self._returns("evaluation", stats))

    def waiting(self, message: str, actor: str) -> None:
        self.event("algorithm.waiting", message, actor=actor)

    def runner_failed(self, index: int, actor: str, error: BaseException, replacement: str | None) -> None:
        raised = isinstance(error, obsray.exceptions.RayTaskError)
        fate = f"{'raised' if raised else 'died'} and is {'' if replacement else 'not '}replaced"
        message = f"EnvRunner {index} {fate}: {headline(error)}"
        self.event(
            "algorithm.runner_failed",
            message,
            "EXCEPTION" if raised else "ACTOR_DIED",
            runner=index,
            actor=actor,
            replacement=replacement,
            traceback=traceback_of(error) if raised else None,
        )
        _failures.add(1, self._labels)
        if replacement:
            warnings.warn(f"{message}. See `obsray why {self.id}`", stacklevel=1)
