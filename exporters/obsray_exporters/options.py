"""Options in a sink's URL."""

from typing import cast
from urllib.parse import parse_qs, parse_qsl

from obsray.events.exporter import Signal

FILTERS = ("entity", "name", "for", "job", "node", "label", "reason", "severity", "since", "until")
_STORED = ("events", "logs", "spans")


def parse(text: str, **defaults: str) -> dict[str, str]:
    given = dict(parse_qsl(text, keep_blank_values=True))
    if given.keys() - defaults.keys():
        raise ValueError(f"the only options are {', '.join(defaults)}")
    return defaults | given


def filters(text: str) -> dict[str, str | list[str]]:
    """The filters of `obsray events` among the options. Names and reasons may be joined by `+`."""
    found: dict[str, str | list[str]] = {}
    for key, values in parse_qs(text).items():
        if key in ("name", "reason", "label"):
            found[key] = values if key == "label" else " ".join(values).split()
        elif key in FILTERS:
            if len(values) > 1:
                raise ValueError(f"{key} is given twice")
            found[key] = values[0]
    return found


def signals(text: str) -> tuple[Signal, ...]:
    """From `events+logs`, whose `+` has become a space. A comma would end the URL."""
    names = text.split()
    if not names or not set(names) <= set(_STORED):
        raise ValueError(f"signals must be some of {'+'.join(_STORED)}")
    return cast(tuple[Signal, ...], tuple(dict.fromkeys(names)))


def number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)
