"""Events, reasons and metrics of Tune: experiments and their trials."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

_TRIAL = {
    "version": "A number that rises with each change of this trial, and so orders its events.",
    "experiment": "The id of the trial's experiment.",
}
_DECISION = {
    **_TRIAL,
    "iteration": "The trial's `training_iteration`.",
    "decided_by": "The scheduler's class.",
    "figures": (
        "The figures behind the decision, such as `metric`, `value`, `cutoff`, `rung`, `bracket` and `rank`."
    ),
}
_FAILURE = {
    **_TRIAL,
    "error_type": "The exception's class.",
    "traceback": "The exception's traceback.",
    "failures": "How many times the trial has failed.",
    "actor": "The id of the trial's actor.",
}
_OUTCOME = {
    "counts": "How many trials ended in each status.",
    "best": "The best trial's id.", "best_label": "The best trial's name.", "best_value": "The best trial's score.",
}  # fmt: skip

EVENTS = (
    EventSpec("experiment.running", "RUNNING", "info", "A Tuner began or resumed a search. The label is its name.", {
        "path": "The experiment's folder.",
        "metric": "The metric that trials are ranked by.",
        "mode": "Whether the best score is the `min` or the `max`.",
        "searcher": "The searcher's class.",
        "scheduler": "The scheduler's class.",
        "planned": "How many trials are planned, if that is known.",
        "finished_before": "After a restore, how many trials had ended already.",
        "best_before": "The `id`, `label`, `score` and `config` of the best five of those.",
    }),
    EventSpec("experiment.finished", "FINISHED", "info", "Every trial has ended.", _OUTCOME, final=True),
    EventSpec(
        "experiment.failed",
        "FAILED",
        "error",
        "The search raised an exception on the driver, or the driver died.",
        {**_OUTCOME, "traceback": "The exception's traceback."},
        final=True,
    ),
    EventSpec("experiment.stopped", "STOPPED", "info", "The search was ended early.", _OUTCOME, final=True),
    EventSpec(
        "trial.pending",
        "PENDING",
        "info",
        "The searcher chose a configuration for a new trial. The label is the trial's name.",
        {
            **_TRIAL,
            "config": "The first 50 of the values that differ between trials, without nesting.",
            "path": "The trial's folder.",
            "score": "After a restore, its last score.",
            "iteration": "After a restore, its last `training_iteration`.",
            "trial_id": (
                "The trial's id in results. It is also the entity's id, unless the trial failed and was restored."
            ),
        },
    ),
    EventSpec("trial.starting", "PENDING", "debug", "The trial waits for its actor to start.", {
        **_TRIAL,
        "actor": "The id of the trial's actor.",
        "resources": "All the resources that the trial holds.",
    }),
    EventSpec("trial.running", "RUNNING", "info", "The trial's code is running.", {
        **_TRIAL,
        "checkpoint": "The checkpoint that it resumes from.",
    }),
    EventSpec("trial.reported", None, "debug", "The trial reported a result.", {
        **_TRIAL,
        "iteration": _DECISION["iteration"],
        "metrics": "The first 50 numbers in the result, without nesting.",
        "score": "The value of the experiment's metric.",
    }),
    EventSpec("trial.checkpointed", None, "debug", "A checkpoint of the trial was stored whole.", {
        **_TRIAL,
        "iteration": _DECISION["iteration"],
        "checkpoint": "The checkpoint's folder.",
    }),
    EventSpec(
        "trial.continued", None, "info", "The scheduler judged the trial, and let it go on.", _DECISION
    ),
    EventSpec(
        "trial.paused", "PAUSED", "info", "The trial gave up its resources, and can be resumed.", _DECISION
    ),
    EventSpec("trial.exploited", None, "info", "The trial copied a better trial's checkpoint and configuration.", {
        **_DECISION,
        "donor": "The trial that it copied.",
        "donor_iteration": "The iteration of that checkpoint.",
        "config": "The new configuration.",
    }),
    EventSpec("trial.restarting", "PENDING", "warning", "The trial failed, and is tried again.", _FAILURE),
    EventSpec(
        "trial.finished",
        "FINISHED",
        "info",
        "The trial's function returned, or the trial met a stop condition.",
        _DECISION,
        final=True,
    ),
    EventSpec("trial.stopped", "STOPPED", "info", "The trial was stopped early.", _DECISION, final=True),
    EventSpec(
        "trial.failed", "FAILED", "error", "The trial failed, and is not tried again.", _FAILURE, final=True
    ),
)  # fmt: skip

REASONS = (
    ReasonSpec("SCHEDULER_PAUSE", "waiting", "Its scheduler has paused the trial."),
    ReasonSpec("OUTPERFORMED", "ending", "Its scheduler stopped the trial, because others did better."),
    ReasonSpec("STOP_CONDITION", "ending", "A stop condition, or its scheduler's `max_t`, was reached."),
    ReasonSpec("TIME_BUDGET", "ending", "The search's `time_budget_s` ran out."),
    ReasonSpec("FAIL_FAST", "ending", "Another trial failed, and `fail_fast` is set."),
    ReasonSpec("INTERRUPTED", "ending", "The search was interrupted. It can be restored."),
)

METRICS = (
    MetricSpec("obsray_tune_trials", "gauge", "", "Trials that have not ended.", ("trainable", "state")),
    MetricSpec(
        "obsray_tune_trials_ended_total", "counter", "", "Trials that have ended.", ("trainable", "state")
    ),
    MetricSpec("obsray_tune_results_total", "counter", "", "Results that trials reported.", ("trainable",)),
    MetricSpec(
        "obsray_tune_best_score",
        "gauge",
        "",
        "The best score reported so far in the running search.",
        ("trainable", "metric"),
        merge="last",
    ),
)
