"""Saying something only the first time."""

import time

_PERIOD_SECONDS = 60
_said: set[str] = set()
_disabled = False
_cleared: float | None = None
"""When the keys were last forgotten, if that is to happen every minute."""


def log_once(key: str) -> bool:
    """True the first time that this process asks about the key. Use as `if log_once("key"): logger.info(...)`."""
    global _cleared
    if _cleared is not None and time.monotonic() - _cleared > _PERIOD_SECONDS:
        _said.clear()
        _cleared = time.monotonic()
    if _disabled or key in _said:
        return False
    _said.add(key)
    return True


def disable_log_once_globally() -> None:
    global _disabled
    _disabled = True


def enable_periodic_logging() -> None:
    """Let each key be said again once a minute."""
    global _cleared
    _cleared = time.monotonic()


def reset_log_once(key: str | None = None) -> None:
    _said.difference_update(list(_said) if key is None else [key])
