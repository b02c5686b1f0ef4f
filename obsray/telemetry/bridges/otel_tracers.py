"""Makes tracers record into the journal for as long as the program has set no provider of its own.

The global provider can be set only once, so obsray leaves it unset and replaces what tracers do meanwhile.
"""

import functools
from types import ModuleType
from typing import Any


@functools.cache
def _tracers() -> ModuleType:
    from obsray.telemetry.otel import tracer

    return tracer


def connect(trace: ModuleType) -> None:
    of_provider = trace.ProxyTracer._tracer.fget

    def tracer(proxy: Any) -> Any:
        found = of_provider(proxy)
        if found is not proxy._noop_tracer:
            return found
        if (ours := proxy.__dict__.get("_obsray_tracer")) is None:
            ours = proxy._obsray_tracer = _tracers().Tracer(proxy._instrumenting_module_name)
        return ours

    def start_as_current_span(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        return _tracers().ProxiedSpan(proxy, args, kwargs)

    trace.ProxyTracer._tracer = property(tracer)
    trace.ProxyTracer.start_as_current_span = start_as_current_span
