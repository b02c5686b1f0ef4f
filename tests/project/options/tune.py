INTERNAL = {
    "tune.FailureConfig": "controller_failure_limit",
    # Files are written straight to storage.
    "tune.SyncConfig": "sync_artifacts_on_checkpoint sync_period sync_timeout",
    # The base of the logarithm does not change the distribution.
    "tune.*log*": "base",
    # The trials and their results are the same one after another.
    "tune.run_experiments": "concurrent",
    # Only a library's own pruner would read these, and schedulers do that work.
    "tune.search.*.add_evaluated_point": "intermediate_values",
    # No point is suggested twice, and the library prints nothing for a suggestion.
    "tune.search.bayesopt.BayesOptSearch": "patience verbose",
}
WORKS = {
    "tune.run": "callbacks checkpoint_config max_concurrent_trials metric mode name num_samples progress_reporter "
    "reuse_actors scheduler search_alg stop storage_filesystem storage_path sync_config time_budget_s "
    "trial_dirname_creator trial_name_creator verbose",
}
REFUSED = {"tune.run": "*", "tune.RunConfig": "log_to_file"}
CALLS = {
    "tune.run": lambda run, **options: run(print, **options),
    "tune.RunConfig": lambda kind, **options: kind(**options),
    "tune.create_scheduler": lambda create, **options: create("hyperband", **options),
    "tune.create_searcher": lambda create, **options: create("random", **options),
    "tune.with_parameters": None,
    # They go to Ax, which names one that it does not know when the search starts.
    "tune.search.ax.AxSearch": None,
}
