"""Tune's trials and RLlib's learning curves."""

from grafana.kit import Dashboard, Logs, Row, Series


def _by(labels: str, values: str, merge: str = "sum") -> dict[str, str]:
    legend = " ".join("{{" + label + "}}" for label in labels.split(", "))
    return {legend: f"{merge} by ({labels}) ({values})"}


def _rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


_DECISIONS = '{service_name=~".+"} | event_name =~ "obsray.trial.(stopped|paused|exploited|failed)"'

_TUNE = Row("Tune", [
    Series("Live trials", _by("trainable, state", "obsray_tune_trials"),
           unit="short", stacked=True, doc="Trials that are pending, running or paused."),
    Series("Ended trials", _by("trainable, state", "obsray_tune_trials_ended_total"),
           unit="short", stacked=True, doc="STOPPED ones were cut short, mostly by their scheduler."),
    Series("Results", _by("trainable", _rate("obsray_tune_results_total")),
           unit="ops", doc="Results that trials report, each second."),
    Series("Best score", _by("trainable, metric", "obsray_tune_best_score", "max"),
           unit="short", doc="The best that any trial of the running search has reported."),
    Logs("Decisions", _DECISIONS),
])  # fmt: skip

_RLLIB = Row("RLlib", [
    Series("Mean return", _by("algorithm, env, use", 'obsray_rllib_episode_return{statistic="mean"}', "avg"),
           unit="short", doc="Of the episodes of the last iteration or evaluation."),
    Series("Environment steps", _by("algorithm, env", _rate("obsray_rllib_env_steps_total")),
           unit="ops", doc="Steps sampled for training, each second."),
    Series("Time by phase", _by("phase", _rate("obsray_rllib_phase_seconds_total")),
           unit="short", stacked=True, doc="Seconds of each second that go to each phase."),
    Series("EnvRunner failures", _by("algorithm", "obsray_rllib_env_runner_failures_total"),
           unit="short", doc="Runners that died or raised."),
])  # fmt: skip

DASHBOARD = Dashboard(
    "Tune and RLlib", "Searches and their decisions; returns, and where time goes.", rows=[_TUNE, _RLLIB]
)
