"""Which traces keep their spans, as `OTEL_TRACES_SAMPLER` says. Events are never sampled.

A decision is made for each task, so the six standard samplers are one comparison here. The SDK, which is slow
to import, is loaded only for a sampler that another package provides.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

_ALL = 1 << 64


class Sampler(NamedTuple):
    """Any of OpenTelemetry's six standard samplers."""

    bound: int = _ALL
    """A trace is kept if the low 64 bits of its id are below this: the OpenTelemetry SDK's rule."""
    follows_parent: bool = True

    def keeps(self, trace_id: str, parent_sampled: bool | None = None, name: str = "") -> bool:
        if parent_sampled is not None and self.follows_parent:
            return parent_sampled
        return self.bound == _ALL or int(trace_id[16:], 16) < self.bound


class PluginSampler:
    """Asks one of the SDK's `Sampler`s, which is told a span's trace, its name and its parent's decision."""

    follows_parent = False

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def keeps(self, trace_id: str, parent_sampled: bool | None = None, name: str = "") -> bool:
        from opentelemetry import context, trace

        number, parent = int(trace_id, 16), context.Context()
        if parent_sampled is not None:
            ids = trace.SpanContext(number, 1, False, trace.TraceFlags(parent_sampled))
            parent = trace.set_span_in_context(trace.NonRecordingSpan(ids), parent)
        return bool(self._sampler.should_sample(parent, number, name).decision.is_sampled())


def sdk_disabled(environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def from_environment(environment: Mapping[str, str] = os.environ) -> Sampler | PluginSampler:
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
    return _plugin(environment["OTEL_TRACES_SAMPLER"].strip(), environment.get("OTEL_TRACES_SAMPLER_ARG"))


def _plugin(name: str, argument: str | None) -> Sampler | PluginSampler:
    from importlib.metadata import entry_points

    found = entry_points(group="opentelemetry_traces_sampler")
    problem = f"the installed ones are {', '.join(sorted(found.names))}"
    if name in found.names:
        try:
            return PluginSampler(found[name].load()(argument))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"OTEL_TRACES_SAMPLER: cannot use {name!r}, so every trace is kept: {problem}", stacklevel=3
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


sampler: Sampler | PluginSampler = Sampler()
"""This process's. `setup.install` reads it from the environment."""
