"""The settings of the networks that algorithms build when they are given no module."""

from dataclasses import dataclass, field


@dataclass
class DefaultModelConfig:
    """The sizes and activations of the default networks' layers."""

    fcnet_hiddens: list[int] = field(default_factory=lambda: [256, 256])
    fcnet_activation: str = "tanh"
    fcnet_use_layernorm: bool = False
    conv_filters: list[list[int]] | None = None
    """For images, with channels last: `[channels, kernel, stride]` of each layer."""
    conv_activation: str = "relu"
    head_fcnet_hiddens: list[int] = field(default_factory=list)
    head_fcnet_activation: str = "relu"
    free_log_std: bool = False
    """Continuous actions have one learnt deviation each, whatever the observation."""
    log_std_clip_param: float = 20.0
    vf_share_layers: bool = True
    use_lstm: bool = False

    def __post_init__(self) -> None:
        if self.use_lstm:
            raise ValueError("`use_lstm` is not supported: modules have no recurrent state")
