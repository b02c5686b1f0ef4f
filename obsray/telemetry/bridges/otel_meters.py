"""Makes instruments record into the journal for as long as the program has set no provider of its own."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from obsray.telemetry import sampling

_RECORDING_METHODS = {
    "_ProxyCounter": "add",
    "_ProxyUpDownCounter": "add",
    "_ProxyHistogram": "record",
    "_ProxyGauge": "set",
}


def connect(otel_metrics: ModuleType) -> None:
    if sampling.sdk_disabled():
        return
    from obsray.telemetry.otel import instruments

    api = otel_metrics._internal
    for name, method in _RECORDING_METHODS.items():
        proxy = getattr(api.instrument, name)
        setattr(proxy, method, _falling_back(getattr(proxy, method), instruments.record))

    # A meter holds a lock, which would keep a function that uses a global one from being a task.
    api._ProxyMeter.__reduce__ = lambda meter: (api.get_meter, (meter.name, meter.version))

    observable = api.instrument._ProxyAsynchronousInstrument
    create = observable.__init__

    @functools.wraps(create)
    def create_and_poll(proxy: Any, *args: Any, **kwargs: Any) -> None:
        create(proxy, *args, **kwargs)
        instruments.poll(proxy)

    observable.__init__ = create_and_poll
    for meter in api._PROXY_METER_PROVIDER._meters:
        for made in meter._instruments:
            if isinstance(made, observable):
                instruments.poll(made)


def _falling_back(of_provider: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(of_provider)
    def method(proxy: Any, amount: float, attributes: Any = None, context: Any = None) -> None:
        if proxy._real_instrument is None:
            ours(proxy, amount, attributes)
        else:
            of_provider(proxy, amount, attributes, context)

    return method
