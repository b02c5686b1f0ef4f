import obsray

_OF_BOTH = (
    "accelerator_type enable_task_events fallback_strategy label_selector memory name num_cpus num_gpus "
    "placement_group placement_group_bundle_index placement_group_capture_child_tasks resources runtime_env "
    "scheduling_strategy"
)
VALUE = 2
INTERNAL = {
    # They set up Ray's own loggers. `logging_config` is for the program's.
    "init": "configure_logging logging_format logging_level",
    "remote": "_labels enable_tensor_transport object_store_memory",
    "runtime_env.RuntimeEnv": "preload_modules",
    # obsray always does what the stronger value asks.
    "shutdown": "wait_for_processes",
    "cluster_utils.Cluster.add_node": "wait",
    "util.state.list_*": "detail",
    # These size or time Ray's transfers and requests. The state API reads the history, and makes no request.
    "wait": "fetch_local",
    "util.as_completed": "chunk_size",
    "util.map_unordered": "chunk_size",
    "util.state.*": "timeout raise_on_missing_output",
    "util.placement_group": "_soft_target_node_id",
    # The history holds text, so nothing is decoded.
    "util.state.get_log": "errors",
    # A bar is lines of output, and a pool's processes are actors, as on Ray.
    "experimental.tqdm_ray.tqdm": "position",
    "util.multiprocessing.Pool": "context",
    "air.FailureConfig": "controller_failure_limit",
    # These are results, which users read.
    "air.Result": "return_value",
    "job_submission.JobInfo": "driver_agent_http_address driver_info end_time",
}
WORKS = {
    "remote": f"{_OF_BOTH} _generator_backpressure_num_objects max_calls max_retries num_returns retry_exceptions "
    "allow_out_of_order_execution concurrency_groups get_if_exists lifetime max_concurrency max_pending_calls "
    "max_restarts max_task_retries namespace",
    "runtime_env.RuntimeEnv": "conda config env_vars pip py_executable py_modules uv "
    "worker_process_setup_hook working_dir",
}
REFUSED = {"air.*.WandbLoggerCallback": "*", "init": "*", "remote": "*", "runtime_env.RuntimeEnv": "*"}
CALLS = {
    "air.*.WandbLoggerCallback": lambda kind, **options: kind("project", **options),
    "air.*.setup_wandb": None,  # `wandb.init` names an option that it does not know.
    "remote": lambda remote, **options: remote(**options)(len),
    "method": lambda method, **options: method(**options),
    "init": lambda init, **options: init(**options),
    "runtime_env.RuntimeEnv": lambda kind, **options: kind(**options),
    "cluster_utils.Cluster.add_node": lambda _, **options: obsray.cluster_utils.Cluster().add_node(**options),
}
