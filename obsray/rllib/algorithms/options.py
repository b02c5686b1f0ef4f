"""Which of RLlib's options each builder method takes."""

from typing import NamedTuple


class Section(NamedTuple):
    """The options that one builder method uses, and those that it accepts without effect."""

    taken: str
    ignored: str = ""
    """Options that only tune RLlib's internals."""


SECTIONS = {
    "environment": Section(
        "env env_config observation_space action_space clip_rewards normalize_actions clip_actions",
        "disable_env_checking is_atari",
    ),
    "env_runners": Section(
        "env_runner_cls num_env_runners num_envs_per_env_runner gym_env_vectorize_mode "
        "num_cpus_per_env_runner "
        "custom_resources_per_env_runner sample_timeout_s rollout_fragment_length explore",
        "create_local_env_runner create_env_on_local_worker validate_env_runners_after_construction "
        "max_requests_in_flight_per_env_runner merge_env_runner_states broadcast_env_runner_states "
        "use_env_runner_state_server env_runner_state_server_max_concurrency compress_observations "
        "episodes_to_numpy episode_lookback_horizon",
    ),
    "learners": Section(
        "num_learners num_cpus_per_learner num_gpus_per_learner custom_resources_per_learner learner_class "
        "learner_config_dict",
        "num_aggregator_actors_per_learner max_requests_in_flight_per_aggregator_actor "
        "max_requests_in_flight_per_learner never_skip_update",
    ),
    "training": Section(
        "gamma lr grad_clip grad_clip_by train_batch_size train_batch_size_per_learner num_epochs "
        "minibatch_size "
        "shuffle_batch_per_epoch learner_class learner_config_dict"
    ),
    "rl_module": Section("model_config rl_module_spec"),
    "evaluation": Section(
        "evaluation_interval evaluation_duration evaluation_duration_unit evaluation_num_env_runners "
        "evaluation_config evaluation_sample_timeout_s",
        "evaluation_parallel_to_training evaluation_force_reset_envs_before_iteration",
    ),
    "debugging": Section("seed", "log_level log_sys_usage"),
    "fault_tolerance": Section(
        "restart_failed_env_runners ignore_env_runner_failures max_num_env_runner_restarts "
        "num_consecutive_env_runner_failures_tolerance",
        "delay_between_env_runner_restarts_s env_runner_health_probe_timeout_s env_runner_restore_timeout_s",
    ),
    "reporting": Section(
        "metrics_num_episodes_for_smoothing min_time_s_per_iteration min_sample_timesteps_per_iteration "
        "min_train_timesteps_per_iteration",
        "metrics_episode_collection_timeout_s log_gradients",
    ),
    "resources": Section("num_cpus_for_main_process placement_strategy"),
    "callbacks": Section("callbacks_class callback_functions"),
    "framework": Section("", "torch_compile_learner torch_compile_worker"),
    "api_stack": Section(""),
}

ONLY_VALUE = {
    "framework": "torch",
    "enable_rl_module_and_learner": True,
    "enable_env_runner_and_connector_v2": True,
    "batch_mode": "truncate_episodes",
    "observation_filter": "NoFilter",
    "env_to_module_connector": None,
    "module_to_env_connector": None,
    "learner_connector": None,
    "num_gpus": 0,
    "num_gpus_per_env_runner": 0,
    "render_env": False,
    "restart_failed_sub_environments": False,
    "use_critic": True,
    "use_gae": True,
    "noisy": False,
    "num_atoms": 1,
}
"""Options of which only RLlib's default is supported."""
