"""A toy library. A test copies this folder into obsray, and changes nothing else."""

import secrets

from obsray import events


def bake(name, minutes):
    loaf = secrets.token_hex(8)
    events.record("loaf.baking", loaf, label=name, attributes={"minutes": minutes})
    if minutes > 60:
        events.record("loaf.failed", loaf, label=name, reason="BURNT")
    else:
        events.record("loaf.finished", loaf, label=name)
