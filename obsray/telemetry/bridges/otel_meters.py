"""Makes instruments record into the journal for as long as the program has set no provider of its own.

The API's stand-in provider is told of ours as it would be of a real one, which leaves `set_meter_provider`
unused.
"""

import copyreg
import os
from types import ModuleType
from typing import Any

from obsray.telemetry import sampling


def connect(otel_metrics: ModuleType) -> None:
    if sampling.sdk_disabled() or "OTEL_PYTHON_METER_PROVIDER" in os.environ:
        return
    stand_in = otel_metrics.get_meter_provider()
    if (forward_to := getattr(stand_in, "on_set_meter_provider", None)) is None:
        return  # The program has set its own already.
    from obsray.telemetry.otel.meter import MeterProvider, reduce_meter

    # A meter holds a lock, which would keep a function that uses a global one from being a task.
    copyreg.pickle(type(stand_in.get_meter("obsray")), reduce_meter)
    ours = MeterProvider()
    forward_to(ours)
    # The API itself will move the instruments that it has just made again.
    ours.observables.clear()

    def give_way(provider: Any) -> None:
        forward_to(provider)
        ours.give_way(provider)

    stand_in.on_set_meter_provider = give_way
