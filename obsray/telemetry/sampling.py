"""Which traces keep their spans, as `OTEL_TRACES_SAMPLER` says. Events are never sampled."""

import os
import warnings
from collections.abc import Mapping
from typing import NamedTuple

_ALL = 1 << 64


class Sampler(NamedTuple):
    bound: int = _ALL
    """A trace is kept if the low 64 bits of its id are below this: the OpenTelemetry SDK's rule."""
    follows_parent: bool = True

    def keeps(self, trace_id: str, parent_sampled: bool | None = None) -> bool:
        if parent_sampled is not None and self.follows_parent:
            return parent_sampled
        return self.bound == _ALL or int(trace_id[16:], 16) < self.bound


def sdk_disabled(environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def from_environment(environment: Mapping[str, str] = os.environ) -> Sampler:
    """A value that cannot be used gives a warning and the default, as the specification asks."""
    if sdk_disabled(environment):
        return Sampler(0, follows_parent=False)
    name = environment.get("OTEL_TRACES_SAMPLER", "").strip().lower() or "parentbased_always_on"
    rule, follows_parent = name.removeprefix("parentbased_"), name.startswith("parentbased_")
    if rule == "always_on":
        return Sampler(_ALL, follows_parent)
    if rule == "always_off":
        return Sampler(0, follows_parent)
    if rule == "traceidratio":
        return Sampler(round(_ratio(environment.get("OTEL_TRACES_SAMPLER_ARG", "")) * _ALL), follows_parent)
    warnings.warn(
        f"OTEL_TRACES_SAMPLER: obsray has no sampler {name!r}, and keeps every trace. "
        "It has always_on, always_off, traceidratio and their parentbased_ forms.",
        stacklevel=2,
    )
    return Sampler()


def _ratio(text: str) -> float:
    try:
        if 0 <= (ratio := float(text.strip() or 1)) <= 1:
            return ratio
    except ValueError:
        pass
    warnings.warn(f"OTEL_TRACES_SAMPLER_ARG: {text!r} is not between 0 and 1; using 1.", stacklevel=3)
    return 1.0


sampler = Sampler()
"""This process's. `setup.install` reads it from the environment."""
