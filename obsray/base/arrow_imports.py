"""Keeps numpy and pandas out of processes that run only obsray's own code."""

import os
import sys


class _Absent:
    """`None` in `sys.modules` would not do: Arrow's compiled code takes that for the module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("numpy", "pandas"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def load_arrow_alone() -> None:
    """Arrow imports numpy and pandas where they are installed: half a second and 80 MB, for nothing here."""
    if "pyarrow" not in sys.modules and "numpy" not in sys.modules:
        sys.meta_path.insert(0, _Absent())
        # Arrow's own allocator holds on to what a large batch once needed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
