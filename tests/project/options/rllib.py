"""The builder methods' own table, `obsray.rllib.algorithms.options`, says what each takes."""

import importlib.util

VALUE = "yes"
INTERNAL = {
    # They leave out the parts of a module that one role does not need, to save memory.
    "rllib.core.rl_module.RLModule": "learner_only",
    "rllib.core.rl_module.RLModule.get_state": "inference_only",
    # A configuration is never frozen.
    "rllib.*Config.copy": "copy_frozen",
}
WORKS = {}
REFUSED = {"rllib.*Config.*": "*"}
CALLS = {"rllib.*.forward_*": None, "rllib.*Config.overrides": None}

if importlib.util.find_spec("torch") and importlib.util.find_spec("gymnasium"):
    from obsray.rllib.algorithms.dqn import DQNConfig
    from obsray.rllib.algorithms.options import SECTIONS
    from obsray.rllib.algorithms.ppo import PPOConfig
    from obsray.rllib.callbacks.callbacks import HOOKS

    INTERNAL |= {f"rllib.*Config.{name}": section.ignored for name, section in SECTIONS.items()}
    WORKS |= {f"rllib.*Config.{name}": section.taken for name, section in SECTIONS.items()}
    WORKS["rllib.*Config.callbacks"] = " ".join(HOOKS)
    for kind in (DQNConfig, PPOConfig):
        WORKS[f"rllib.*.{kind.__name__}.training"] = kind.own_training_options
        CALLS[f"rllib.*.{kind.__name__}.*"] = lambda method, kind=kind, **options: method(kind(), **options)
