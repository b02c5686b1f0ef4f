"""Makes tracers record into the journal for as long as the program has set no provider of its own.

The global provider can be set only once, so obsray leaves it unset and replaces what tracers do meanwhile.
"""

from types import ModuleType
from typing import Any


def connect(trace: ModuleType) -> None:
    of_provider = trace.ProxyTracer._tracer.fget

    def tracer(proxy: Any) -> Any:
        found = of_provider(proxy)
        if found is not proxy._noop_tracer:
            return found
        if (ours := proxy.__dict__.get("_obsray_tracer")) is None:
            from obsray.telemetry.otel.tracer import Tracer

            ours = proxy._obsray_tracer = Tracer(proxy._instrumenting_module_name)
        return ours

    trace.ProxyTracer._tracer = property(tracer)
