"""PPO and its settings."""

from typing import Any

from obsray.rllib.algorithms.algorithm import Algorithm
from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig
from obsray.rllib.algorithms.ppo.learner import PPOTorchLearner
from obsray.rllib.algorithms.ppo.module import DefaultPPOTorchRLModule
from obsray.rllib.core.rl_module.rl_module import RLModuleSpec
from obsray.rllib.core.schedules import Schedule, check_schedule


class PPOConfig(AlgorithmConfig):
    """The settings of PPO. `build_algo()` makes the algorithm."""

    own_training_options = (
        "lambda_ use_kl_loss kl_coeff kl_target vf_loss_coeff entropy_coeff clip_param vf_clip_param"
    )
    default_module = DefaultPPOTorchRLModule
    default_learner = PPOTorchLearner

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or PPO)
        self.num_env_runners = 2
        self.lr = 5e-5
        self.train_batch_size, self.minibatch_size, self.num_epochs, self.shuffle_batch_per_epoch = (
            4000,
            128,
            30,
            True,
        )
        self.lambda_ = 1.0
        self.use_kl_loss, self.kl_coeff, self.kl_target = True, 0.2, 0.01
        self.vf_loss_coeff, self.clip_param, self.vf_clip_param = 1.0, 0.3, 10.0
        self.entropy_coeff: Schedule = 0.0

    def default_model_config(self) -> dict[str, Any]:
        return {"vf_share_layers": False}

    def validate(self) -> None:
        super().validate()
        check_schedule("entropy_coeff", self.entropy_coeff)
        if not 0 <= self.lambda_ <= 1:
            raise ValueError(f"`lambda_` must be from 0 to 1; got {self.lambda_}")


class PPO(Algorithm):
    @classmethod
    def get_default_config(cls) -> PPOConfig:
        return PPOConfig(cls)

    def check_spec(self, spec: RLModuleSpec) -> None:
        if not hasattr(spec.module_class, "compute_values"):
            raise TypeError(
                f"For PPO, {spec.module_class} must define `compute_values`: see ValueFunctionAPI"
            )

    def training_step(self) -> None:
        self.learn(self.sample(self.config.total_train_batch_size))
        self.sync_weights()
