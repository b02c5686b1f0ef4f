INTERNAL = {
    # Each worker reads its share from wherever it is.
    "train.DataConfig": "enable_shard_locality",
    "train.DataConfig.configure": "worker_handles worker_node_ids",
    # There is no controller process to restart.
    "train.FailureConfig": "controller_failure_limit",
    # A result, which users read.
    "train.Result": "return_value",
}
WORKS = {
    "train.*Trainer": "dataset_config datasets metadata resume_from_checkpoint run_config "
    "scaling_config train_loop_config"
}
REFUSED = {
    "train.*Trainer": "*",
    "train.ScalingConfig": "use_tpu",
    "train.report": "checkpoint_upload_fn validation",
}
CALLS = {
    "train.*Trainer": lambda kind, **options: kind(print, **options),
    "train.ScalingConfig": lambda kind, **options: kind(**options),
    "train.report": lambda report, **options: report({}, **options),
}
