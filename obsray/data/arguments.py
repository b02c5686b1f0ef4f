"""Checks of arguments that many methods share."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def optional_whole(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def names(name: str, value: str | Sequence[str]) -> list[str]:
    """One column's name or several, as a list."""
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(v, str) for v in listed):
        raise ValueError(f"{name} must be a column's name or a list of names, not {value!r}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{name} names a column twice: {list(listed)}")
    return list(listed)


def refuse(function: str, options: Mapping[str, Any]) -> None:
    """Raise for the first option that is set, none of them being supported."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{function}() does not support the option {name}")


def block_count(override_num_blocks: int | None, parallelism: int = -1) -> int | None:
    """`parallelism` is the older name."""
    if override_num_blocks is None and parallelism != -1:
        return whole("parallelism", parallelism)
    return None if override_num_blocks == -1 else optional_whole("override_num_blocks", override_num_blocks)


def compression(stream_args: Mapping[str, Any] | None, default: str | None) -> str | None:
    """From `arrow_open_stream_args`, whose `buffer_size` changes nothing that a user can see."""
    given = dict(stream_args or {})
    given.pop("buffer_size", None)
    found: str | None = given.pop("compression", default)
    if given:
        raise NotImplementedError(f"arrow_open_stream_args does not support {next(iter(given))}")
    return found


def codec(name: str, value: Any) -> Any:
    if not all(
        one is None or isinstance(one, bool) or callable(one)
        for one in (value if isinstance(value, list) else [value])
    ):
        raise ValueError(f"{name} must be true, false, a function or a list of those, not {value!r}")
    return value
