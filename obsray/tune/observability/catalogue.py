"""Events, reasons and metrics of Tune: experiments and their trials."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

_TRIAL = {
    "version": "Rises with each change of this trial.",
    "experiment": "The experiment that it belongs to.",
}
_DECISION = {
    **_TRIAL,
    "iteration": "Its `training_iteration`.",
    "decided_by": "The scheduler's class.",
    "figures": (
        "What the decision rests on: `metric`, `value`, `cutoff`, `rung`, `bracket`, `rank`, `rivals`..."
    ),
}
_FAILURE = {
    **_TRIAL,
    "error_type": "The exception's class.",
    "traceback": "Its traceback.",
    "failures": "How often it has failed.",
    "actor": "The actor that it ran in.",
}
_OUTCOME = {
    "counts": "How many trials ended in each status.",
    "best": "The best trial.", "best_label": "Its name.", "best_value": "Its score.",
}  # fmt: skip

EVENTS = (
    EventSpec(
        "experiment.running",
        "RUNNING",
        "info",
        "A Tuner began or resumed a search. The label is its name.",
        {
            "path": "Its folder.",
            "metric": "What trials are ranked by.",
            "mode": "`min` or `max`.",
            "searcher": "The searcher's class.",
            "scheduler": "The scheduler's class.",
            "planned": "How many trials it is to have, if that is known.",
            "finished_before": "After a restore, how many had ended already.",
        },
    ),
    EventSpec("experiment.finished", "FINISHED", "info", "Every trial has ended.", _OUTCOME, final=True),
    EventSpec(
        "experiment.failed",
        "FAILED",
        "error",
        "The driver's loop raised, or the driver died.",
        {
            **_OUTCOME,
            "traceback": "What was raised.",
        },
        final=True,
    ),
    EventSpec("experiment.stopped", "STOPPED", "info", "It was ended early.", _OUTCOME, final=True),
    EventSpec(
        "trial.pending",
        "PENDING",
        "info",
        "A configuration was chosen. The label is the trial's name.",
        {
            **_TRIAL,
            "config": "The values that differ between trials, flat; the first 50.",
            "path": "Its folder.",
            "trial_id": (
                "Its id in results. That is the entity's id too, unless it failed and was taken up again."
            ),
        },
    ),
    EventSpec(
        "trial.starting",
        "PENDING",
        "debug",
        "It waits for its actor.",
        {
            **_TRIAL,
            "actor": "That actor.",
            "resources": "What the trial holds in all.",
        },
    ),
    EventSpec(
        "trial.running",
        "RUNNING",
        "info",
        "Its code runs.",
        {
            **_TRIAL,
            "checkpoint": "The checkpoint that it resumes from.",
        },
    ),
    EventSpec(
        "trial.reported",
        None,
        "debug",
        "It reported a result.",
        {
            **_TRIAL,
            "iteration": _DECISION["iteration"],
            "metrics": "The numbers in the result, flat; the first 50.",
            "score": "The experiment's metric.",
        },
    ),
    EventSpec(
        "trial.checkpointed",
        None,
        "debug",
        "A checkpoint was committed.",
        {
            **_TRIAL,
            "iteration": _DECISION["iteration"],
            "checkpoint": "Its folder.",
        },
    ),
    EventSpec("trial.continued", None, "info", "Its scheduler judged it, and let it go on.", _DECISION),
    EventSpec("trial.paused", "PAUSED", "info", "It gave up its resources, and can be resumed.", _DECISION),
    EventSpec(
        "trial.exploited",
        None,
        "info",
        "It took over another trial's checkpoint and configuration.",
        {
            **_DECISION,
            "donor": "That trial.",
            "donor_iteration": "The iteration of that checkpoint.",
            "config": "The new configuration.",
        },
    ),
    EventSpec("trial.restarting", "PENDING", "warning", "It failed, and is tried again.", _FAILURE),
    EventSpec(
        "trial.finished", "FINISHED", "info", "It returned, or met a stop condition.", _DECISION, final=True
    ),
    EventSpec("trial.stopped", "STOPPED", "info", "It was cut short.", _DECISION, final=True),
    EventSpec("trial.failed", "FAILED", "error", "It failed, and is not tried again.", _FAILURE, final=True),
)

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
