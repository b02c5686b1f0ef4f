"""Makes tracers record into the journal for as long as the program has set no provider of its own.

The global provider can be set only once, so obsray leaves it unset and extends the API's stand-in tracers.
"""

import functools
from types import ModuleType
from typing import Any


@functools.cache
def _tracers() -> ModuleType:
    from obsray.telemetry.otel import tracer

    return tracer


def connect(trace: ModuleType) -> None:
    stand_in, proxy_class = trace.ProxyTracerProvider, trace.ProxyTracer
    get_proxy, start_theirs = stand_in.get_tracer, proxy_class.start_span

    @functools.wraps(get_proxy)
    def get_tracer(provider: Any, instrumenting_module_name: str, *args: Any, **kwargs: Any) -> Any:
        tracer = get_proxy(provider, instrumenting_module_name, *args, **kwargs)
        if type(tracer) is proxy_class:
            tracer.obsray_scope = instrumenting_module_name
        return tracer

    def start_span(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        if type(trace.get_tracer_provider()) is stand_in:
            return _tracers().Tracer(proxy.obsray_scope).start_span(*args, **kwargs)
        return start_theirs(proxy, *args, **kwargs)

    def current_span(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        if type(trace.get_tracer_provider()) is stand_in:
            return _tracers().Tracer(proxy.obsray_scope).start_as_current_span(*args, **kwargs)
        return their_current_span(proxy, *args, **kwargs)

    def start_as_current_span(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        return _tracers().ProxiedSpan(proxy, args, kwargs)

    their_current_span = proxy_class.start_as_current_span
    # A tracer from before obsray was imported has no public way to tell its name.
    proxy_class.obsray_scope, proxy_class.obsray_current_span = "", current_span
    proxy_class.start_span, proxy_class.start_as_current_span = start_span, start_as_current_span
    stand_in.get_tracer = get_tracer
