"""From reports of load to a number of replicas. No I/O and no clock."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from obsray.serve import series
from obsray.serve.autoscaling_policy import AutoscalingContext, TimeStampedValue
from obsray.serve.config import AutoscalingConfig
from obsray.serve.context import DeploymentID, ReplicaID
from obsray.serve.series import Series
from obsray.serve.wire import Report


@dataclasses.dataclass(frozen=True)
class Decision:
    """A new number of replicas, with the figures that led to it."""

    replicas: int
    message: str
    figures: dict[str, Any]


class Autoscaler:
    """One deployment's reports, and how long its load has pointed the same way."""

    def __init__(self, key: DeploymentID, config: AutoscalingConfig) -> None:
        self.key = key
        self.config = config
        self.policy_state: dict[str, Any] = {}
        self._reports: dict[str, tuple[float, Report]] = {}
        self._totals: tuple[float, float] | None = None
        self._direction = 0
        self._since = 0.0
        self._scaled: dict[int, float] = {}

    def add(self, report: Report, now: float) -> None:
        def dated(points: Series) -> Series:
            return [(now + time, value) for time, value in points]

        custom = {name: dated(points) for name, points in report.custom.items()}
        kept = Report(report.sender, report.from_replica, dated(report.running), dated(report.queued), custom)
        self._reports[report.sender] = now, kept
        self._totals = None

    def forget(self, sender: str) -> None:
        if self._reports.pop(sender, None) is not None:
            self._totals = None

    def idle(self, wanted: int) -> bool:
        """Whether the default policy can have nothing to say until the next report."""
        return not self._reports and wanted == self.config.min_replicas

    def _load(self, now: float) -> tuple[float, float]:
        """Ongoing (running and queued) and queued requests."""
        silence = max(2 * self.config.metrics_interval_s, 10.0)
        for sender in [sender for sender, (time, _) in self._reports.items() if now - time > silence]:
            self.forget(sender)
        if self._totals is None:
            reports = [report for _, report in self._reports.values()]
            queued = [report.queued for report in reports]
            # Both ends count the same running requests. A replica whose loop is blocked sees too few, and
            # so does a caller that has died, so the larger count stands.
            sides = ([r.running for r in reports if r.from_replica is side] for side in (True, False))
            ongoing = max(self._aggregate([*running, *queued]) for running in sides)
            self._totals = ongoing, self._aggregate(queued)
        return self._totals

    def _aggregate(self, parts: Sequence[Series]) -> float:
        return series.aggregate(series.add(parts), self.config.aggregation_function)

    def _waiting_now(self) -> float:
        return sum(report.queued[-1][1] for _, report in self._reports.values() if report.queued)

    def context(self, now: float, running: Sequence[str], wanted: int) -> AutoscalingContext:
        ongoing, queued = self._load(now)
        raw: dict[str, dict[ReplicaID, list[TimeStampedValue]]] = {}
        aggregated: dict[str, dict[ReplicaID, float]] = {}
        for _, report in self._reports.values():
            for name, points in report.custom.items():
                replica = ReplicaID(report.sender, self.key)
                raw.setdefault(name, {})[replica] = [TimeStampedValue(*point) for point in points]
                aggregated.setdefault(name, {})[replica] = self._aggregate([points])
        return AutoscalingContext(
            deployment_id=self.key,
            deployment_name=self.key.name,
            app_name=self.key.app_name,
            current_num_replicas=len(running),
            target_num_replicas=wanted,
            running_replicas=[ReplicaID(replica, self.key) for replica in running],
            # With no replica, a request that has only just arrived must count in full.
            total_num_requests=ongoing if running else max(ongoing, self._waiting_now()),
            total_queued_requests=queued if running else max(queued, self._waiting_now()),
            aggregated_metrics=aggregated,
            raw_metrics=raw,
            capacity_adjusted_min_replicas=self.config.min_replicas,
            capacity_adjusted_max_replicas=self.config.max_replicas,
            policy_state=self.policy_state,
            last_scale_up_time=self._scaled.get(1),
            last_scale_down_time=self._scaled.get(-1),
            current_time=now,
            config=self.config,
        )

    def decide(self, context: AutoscalingContext, desired: float, policy: str | None) -> Decision | None:
        """Apply factors, bounds and delays to what a policy asks for. `policy` is `None` for the default."""
        config, now, wanted = self.config, context.current_time, context.target_num_replicas
        replicas = config.clamp(self._damp(context.current_num_replicas or wanted, desired))
        if replicas == 0 and wanted > 1:
            replicas = 1
        direction = (replicas > wanted) - (replicas < wanted)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if not direction or now - self._since < self._delay(wanted, replicas):
            return None
        figures = {
            "policy": policy or "default",
            "desired": round(desired, 3),
            "ongoing_requests": round(context.total_num_requests, 3),
            "queued_requests": round(context.total_queued_requests, 3),
            "target_ongoing_requests": config.target_ongoing_requests,
            "aggregation": str(config.aggregation_function),
            "look_back_s": config.look_back_period_s,
            "running_replicas": context.current_num_replicas,
            "min_replicas": config.min_replicas,
            "max_replicas": config.max_replicas,
            "factor": config.get_upscaling_factor() if direction > 0 else config.get_downscaling_factor(),
            "held_s": round(now - self._since, 3),
        }
        self._direction, self._scaled[direction] = 0, now
        return Decision(replicas, _explain(figures, replicas), figures)

    def _damp(self, current: int, desired: float) -> int:
        if not current:
            return _ceil(desired * self.config.get_upscaling_factor())
        if desired >= current:
            return _ceil(current + self.config.get_upscaling_factor() * (desired - current))
        damped = _ceil(current + self.config.get_downscaling_factor() * (desired - current))
        return max(min(damped, current - 1), int(desired > 0)) if _ceil(desired) < current else current

    def _delay(self, wanted: int, replicas: int) -> float:
        config = self.config
        if replicas > wanted:
            return config.upscale_delay_s if wanted else 0.0
        if replicas == 0 and config.downscale_to_zero_delay_s is not None:
            return config.downscale_to_zero_delay_s
        return config.downscale_delay_s


def _ceil(value: float) -> int:
    """Rounding noise adds no replica, but any load at all needs one."""
    return max(math.ceil(value - 1e-6), int(value > 0))


def _explain(figures: Mapping[str, Any], replicas: int) -> str:
    desired = figures["desired"]
    if figures["policy"] == "default":
        text = (
            f"{figures['ongoing_requests']:g} ongoing requests "
            f"({figures['queued_requests']:g} of them queued; "
            f"the {figures['aggregation']} over {figures['look_back_s']:g} s) at a target of "
            f"{figures['target_ongoing_requests']:g} a replica call for {desired:g}"
        )
    else:
        text = f"The policy {figures['policy']} asked for {desired:g}"
    if replicas == figures["max_replicas"] < desired:
        return f"{text}; max_replicas is {replicas}."
    if desired < figures["min_replicas"] == replicas:
        return f"{text}; min_replicas is {replicas}."
    if figures["factor"] != 1:
        return f"{text}; with a factor of {figures['factor']:g} that makes {replicas}."
    return f"{text}; zero is reached only from 1." if desired == 0 < replicas else f"{text}."


def consult(
    policy: Callable[[Any], Any], contexts: Mapping[DeploymentID, AutoscalingContext], whole_application: bool
) -> dict[DeploymentID, tuple[float, dict[str, Any]]]:
    """Call a user's policy, and check what it returns: a count and a state for each deployment."""
    answer = policy(dict(contexts) if whole_application else next(iter(contexts.values())))
    if not isinstance(answer, tuple | list) or len(answer) != 2:
        raise TypeError(f"a policy must return (decision, state), not {answer!r}")
    counts: Any
    counts, states = answer if whole_application else (dict.fromkeys(contexts, part) for part in answer)
    for key, count in counts.items():
        if key not in contexts:
            raise ValueError(
                f"it decided for {key!r}, which is not an autoscaled deployment of this application"
            )
        if not 0 <= float(count) < math.inf:
            raise ValueError(f"it asked for {count!r} replicas")
    return {key: (float(count), (states or {}).get(key) or {}) for key, count in counts.items()}
