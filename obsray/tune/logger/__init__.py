"""Callbacks that write each trial's results where other tools read them."""

import importlib.util
import os
from typing import Any

from obsray.tune.logger.csv import CSVLoggerCallback
from obsray.tune.logger.json import JsonLoggerCallback
from obsray.tune.logger.logger import LoggerCallback, pretty_print
from obsray.tune.logger.tensorboardx import TBXLoggerCallback

__all__ = ["CSVLoggerCallback", "JsonLoggerCallback", "LoggerCallback", "TBXLoggerCallback", "pretty_print"]


def default_loggers(given: list[Any]) -> list[LoggerCallback]:
    """Those that every search has, unless it was given one of the same kind."""
    if os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") == "1":
        return []
    kinds = [CSVLoggerCallback, *([TBXLoggerCallback] if importlib.util.find_spec("tensorboardX") else [])]
    return [kind() for kind in kinds if not any(isinstance(callback, kind) for callback in given)]
