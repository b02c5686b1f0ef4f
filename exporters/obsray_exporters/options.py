"""Options in a sink's URL."""

from typing import cast
from urllib.parse import parse_qsl

from obsray.events.exporter import Signal

_STORED = ("events", "logs", "spans")


def parse(text: str, **defaults: str) -> dict[str, str]:
    given = dict(parse_qsl(text, keep_blank_values=True))
    if given.keys() - defaults.keys():
        raise ValueError(f"the only options are {', '.join(defaults)}")
    return defaults | given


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
