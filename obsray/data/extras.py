"""Loads the libraries that only some readers and writers need."""

import importlib
from typing import Any


def load(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install it on every node with: pip install 'obsray[{extra}]'"
        ) from None
